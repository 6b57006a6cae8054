//! The machinery that maps a struct to a JSON object of a config: typed keys, and a record of the
//! keys that the source had.

use std::mem::take;

use serde_json::{Map, Value};

use super::part::{Json, Part};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Name {
    /// The Rust field's name. Two fields share one JSON key where specs 2 and 3 give that key
    /// different types.
    pub(super) field: &'static str,
    pub json: &'static str,
}

/// A typed key, which identifies a field of `S` that holds a `T`.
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
    /// Returns whether this is a list that may repeat entries, and so is merged by appending.
    pub fn is_concatenated(self) -> bool {
        matches!(self.name.json, "append" | "options" | "mountOptions")
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Written {
    Field(Name),
    Unknown(String, Value),
    /// A known key whose value is null or has the wrong type.
    Mistyped(String, Value),
}

/// An object's keys, in the order in which they were written.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout(Vec<Written>);

/// The fields that were in the source or have been assigned a value.
pub type Fields<'a> = Vec<(Name, &'a dyn Json)>;

impl Layout {
    fn has(&self, name: Name) -> bool {
        let is_named_field = |written: &Written| matches!(written, Written::Field(field_name) if *field_name == name);
        self.0.iter().any(is_named_field)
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

    /// Adds a child's keys. New keys go after the parent's.
    pub(super) fn join(&mut self, child: Self) {
        for written in child.0 {
            match written {
                Written::Field(name) => self.add(name),
                Written::Unknown(_, Value::Null) | Written::Mistyped(_, Value::Null) => {}
                other => self.0.push(other),
            }
        }
    }

    /// Builds the JSON object. A repeated key keeps its first position and takes its last value.
    pub(super) fn write(&self, fields: &Fields<'_>) -> Value {
        let field = |&(name, value): &(Name, &dyn Json)| {
            Some((name.json.to_owned(), value.to_json())).filter(|(_, json)| !json.is_null())
        };
        let written = self.0.iter().filter_map(|written| match written {
            Written::Field(name) => {
                field(fields.iter().find(|(field_name, _)| field_name == name)?)
            }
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

    /// Returns the field unless it is absent. An explicit empty list or `false` counts as present.
    fn if_present<T: Part>(&self, key: Key<Self, T>) -> Option<&T> {
        Some((key.get)(self)).filter(|value| self.layout().has(key.name) || **value != T::default())
    }

    /// Returns whether the field is present and not empty.
    fn has<T: Part>(&self, key: Key<Self, T>) -> bool {
        self.if_present(key).is_some_and(|value| !value.is_blank())
    }

    /// Returns the key's JSON value if that value is not a `T`.
    fn mistyped<T>(&self, key: Key<Self, T>) -> Option<&Value> {
        let mut entries = self.layout().mistyped();
        entries.find_map(|(name, value)| (name == key.name.json).then_some(value))
    }

    /// Sets the field. Unlike a plain assignment, this writes the key even if its value is the
    /// default, and places a new key after the existing ones.
    fn set<T>(&mut self, key: Key<Self, T>, value: impl Into<T>) {
        *(key.get_mut)(self) = value.into();
        self.layout_mut().add(key.name);
    }

    fn with<T>(mut self, key: Key<Self, T>, value: impl Into<T>) -> Self {
        self.set(key, value);
        self
    }

    /// Removes the key and returns its value.
    fn remove<T: Part>(&mut self, key: Key<Self, T>) -> T {
        let is_other = |written: &Written| *written != Written::Field(key.name);
        self.layout_mut().0.retain(is_other);
        take((key.get_mut)(self))
    }
}

/// Records a position in the layout for each field that was assigned without `set`.
pub(super) fn record_assigned_fields(section: &mut impl Section) {
    let names: Vec<_> = section.fields().iter().map(|(name, _)| *name).collect();
    for name in names {
        section.layout_mut().add(name);
    }
}

/// Merges one field. `record_assigned_fields` must have run on the parent and on every child.
pub(super) fn merge_field<S: Section, T: Part>(parent: &mut S, children: &mut [S], key: Key<S, T>) {
    let mut values = children
        .iter_mut()
        .filter(|child| child.layout().has(key.name))
        .map(|child| take((key.get_mut)(child)));
    let is_absent = !parent.layout().has(key.name);
    let merged = (key.get_mut)(parent);
    if is_absent {
        *merged = values.next().unwrap_or_default();
    }
    if key.is_concatenated() {
        merged.concatenate(values.collect());
    } else {
        merged.merge(values.collect());
    }
}

/// Declares the model's structs. A field's JSON key is its name, unless `= "key"` gives another. An
/// `impl` block after a struct overrides methods of `Part`.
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
                [$(self.if_present(Self::$field).map(|value| (Self::$field.name, value as &dyn Json))),*]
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
                let direct = self.layout.mistyped().next().map(|(key, _)| key);
                direct.or_else(|| self.fields().into_iter().find_map(|(_, value)| value.mistyped_key()))
            }
        }

        impl Part for $section {
            fn fits(json: &serde_json::Value) -> bool {
                json.is_object()
            }

            // If this were inlined, its code would be repeated in every enclosing section.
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
                section::record_assigned_fields(self);
                children.iter_mut().for_each(section::record_assigned_fields);
                $(section::merge_field(self, &mut children, Self::$field);)*
                children.into_iter().for_each(|child| self.layout.join(child.layout));
            }

            $($($methods)*)?
        }
    )*};
}

pub(super) use sections;
