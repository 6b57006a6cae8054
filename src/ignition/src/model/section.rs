//! What makes a struct a JSON object of a config: its typed keys, and the record of how it was
//! written.

use std::mem::take;

use serde_json::{Map, Value};

use super::part::{Json, Part};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Name {
    /// Two fields share a key where specs 2 and 3 give it different types.
    pub(super) field: &'static str,
    pub json: &'static str,
}

/// A field of `S` that holds a `T`.
pub struct Key<S, T> {
    pub name: Name,
    pub get: fn(&S) -> &T,
    pub get_mut: fn(&mut S) -> &mut T,
}

impl<S, T> Clone for Key<S, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S, T> Copy for Key<S, T> {}

impl<S, T> Key<S, T> {
    /// Whether it is a list that may repeat an entry, and is merged end to end.
    pub fn is_concatenated(self) -> bool {
        matches!(self.name.json, "append" | "options" | "mountOptions")
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Written {
    Field(Name),
    Unknown(String, Value),
    /// A known key whose value is null, or of another type.
    Mistyped(String, Value),
}

/// An object's keys, in the order in which they were written.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout(Vec<Written>);

/// The fields that were written or have been given a value.
pub type Fields<'a> = Vec<(Name, &'a dyn Json)>;

impl Layout {
    fn has(&self, name: Name) -> bool {
        let is_it = |written: &Written| matches!(written, Written::Field(own) if *own == name);
        self.0.iter().any(is_it)
    }

    fn add(&mut self, name: Name) {
        if !self.has(name) {
            self.0.push(Written::Field(name));
        }
    }

    pub(super) fn keep(&mut self, key: String, value: Value, known: &[Name]) {
        self.0.push(if known.iter().any(|name| name.json == key) {
            Written::Mistyped(key, value)
        } else {
            Written::Unknown(key, value)
        });
    }

    /// A child's new keys go after the parent's.
    pub(super) fn join(&mut self, child: Self) {
        for written in child.0 {
            match written {
                Written::Field(name) => self.add(name),
                Written::Unknown(_, Value::Null) | Written::Mistyped(_, Value::Null) => {}
                other => self.0.push(other),
            }
        }
    }

    /// A key that comes again keeps its first position and takes its last value.
    pub(super) fn write(&self, fields: &Fields<'_>) -> Value {
        let field = |&(name, value): &(Name, &dyn Json)| {
            Some((name.json.to_owned(), value.to_json())).filter(|(_, json)| !json.is_null())
        };
        let written = self.0.iter().filter_map(|written| match written {
            Written::Field(name) => field(fields.iter().find(|(own, _)| own == name)?),
            Written::Unknown(key, value) | Written::Mistyped(key, value) => {
                Some((key.clone(), value.clone()))
            }
        });
        let assigned = fields.iter().filter(|(name, _)| !self.has(*name));
        Map::from_iter(written.chain(assigned.filter_map(field))).into()
    }

    pub(super) fn is_blank(&self, fields: &Fields<'_>) -> bool {
        fields.iter().all(|(_, value)| value.is_blank())
            && self.0.iter().all(|written| match written {
                Written::Field(_) => true,
                Written::Unknown(_, value) | Written::Mistyped(_, value) => {
                    glowplug_base::yaml::is_blank(value)
                }
            })
    }

    pub(super) fn mistyped(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().filter_map(|written| match written {
            Written::Mistyped(key, value) if !value.is_null() => Some((key.as_str(), value)),
            _ => None,
        })
    }
}

pub trait Section: Part {
    fn layout(&self) -> &Layout;
    fn layout_mut(&mut self) -> &mut Layout;
    fn fields(&self) -> Fields<'_>;

    /// The field, unless it is absent: an empty list or a `false` that was written counts.
    fn given<T: Part>(&self, key: Key<Self, T>) -> Option<&T> {
        Some((key.get)(self)).filter(|value| self.layout().has(key.name) || **value != T::default())
    }

    /// Whether the field is there, with something in it.
    fn has<T: Part>(&self, key: Key<Self, T>) -> bool {
        self.given(key).is_some_and(|value| !value.is_blank())
    }

    /// What stands at the key in place of a `T`.
    fn mistyped<T>(&self, key: Key<Self, T>) -> Option<&Value> {
        let mut all = self.layout().mistyped();
        all.find_map(|(name, value)| (name == key.name.json).then_some(value))
    }

    /// Unlike an assignment, this has even a default written, and a new key written next.
    fn set<T>(&mut self, key: Key<Self, T>, value: impl Into<T>) {
        *(key.get_mut)(self) = value.into();
        self.layout_mut().add(key.name);
    }

    fn with<T>(mut self, key: Key<Self, T>, value: impl Into<T>) -> Self {
        self.set(key, value);
        self
    }

    /// Leaves the key absent.
    fn remove<T: Part>(&mut self, key: Key<Self, T>) -> T {
        let is_other = |written: &Written| *written != Written::Field(key.name);
        self.layout_mut().0.retain(is_other);
        take((key.get_mut)(self))
    }
}

/// Gives the fields that were merely assigned their position.
pub(super) fn settle(section: &mut impl Section) {
    let names: Vec<_> = section.fields().iter().map(|(name, _)| *name).collect();
    for name in names {
        section.layout_mut().add(name);
    }
}

/// All must be settled.
pub(super) fn merge_field<S: Section, T: Part>(parent: &mut S, children: &mut [S], key: Key<S, T>) {
    let mut values = children
        .iter_mut()
        .filter(|child| child.layout().has(key.name))
        .map(|child| take((key.get_mut)(child)));
    let is_absent = !parent.layout().has(key.name);
    let own = (key.get_mut)(parent);
    if is_absent {
        *own = values.next().unwrap_or_default();
    }
    if key.is_concatenated() {
        own.concatenate(values.collect());
    } else {
        own.merge(values.collect());
    }
}

/// Declares structs of the model. A field's key in JSON is its name, unless another follows `=`.
/// A block after `impl` overrides methods of `Part`.
macro_rules! sections {
    ($(
        $(#[$doc:meta])*
        struct $section:ident {
            $($(#[$field_doc:meta])* $field:ident: $type:ty $(= $json:literal)?,)*
        }
        $(impl { $($methods:tt)* })?
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct $section {
            $($(#[$field_doc])* pub $field: $type,)*
            layout: section::Layout,
        }

        #[allow(non_upper_case_globals)]
        impl $section {
            $(pub const $field: section::Key<Self, $type> = section::Key {
                name: section::Name {
                    field: stringify!($field),
                    json: [$($json,)? stringify!($field)][0],
                },
                get: |section| &section.$field,
                get_mut: |section| &mut section.$field,
            };)*
        }

        impl Section for $section {
            fn layout(&self) -> &section::Layout {
                &self.layout
            }

            fn layout_mut(&mut self) -> &mut section::Layout {
                &mut self.layout
            }

            fn fields(&self) -> section::Fields<'_> {
                [$(self.given(Self::$field).map(|it| (Self::$field.name, it as &dyn Json))),*]
                    .into_iter()
                    .flatten()
                    .collect()
            }
        }

        impl Json for $section {
            fn to_json(&self) -> serde_json::Value {
                self.layout.write(&self.fields())
            }

            fn is_blank(&self) -> bool {
                self.layout.is_blank(&self.fields())
            }

            fn mistyped_key(&self) -> Option<&str> {
                let own = self.layout.mistyped().next().map(|(key, _)| key);
                own.or_else(|| self.fields().into_iter().find_map(|(_, it)| it.mistyped_key()))
            }
        }

        impl Part for $section {
            fn fits(json: &serde_json::Value) -> bool {
                json.is_object()
            }

            // Inlined, each would be repeated in every section above it.
            #[inline(never)]
            fn from_json(json: serde_json::Value) -> Self {
                let mut section = Self::default();
                let serde_json::Value::Object(entries) = json else {
                    return section;
                };
                for (key, value) in entries {
                    $(if key == Self::$field.name.json && <$type>::fits(&value) {
                        section.set(Self::$field, <$type>::from_json(value));
                        continue;
                    })*
                    section.layout.keep(key, value, &[$(Self::$field.name),*]);
                }
                section
            }

            #[inline(never)]
            fn merge(&mut self, mut children: Vec<Self>) {
                if children.is_empty() {
                    return;
                }
                section::settle(self);
                children.iter_mut().for_each(section::settle);
                $(section::merge_field(self, &mut children, Self::$field);)*
                children.into_iter().for_each(|child| self.layout.join(child.layout));
            }

            $($($methods)*)?
        }
    )*};
}

pub(super) use sections;
