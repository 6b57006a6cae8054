//! Defines how each kind of value in a config is read, written and merged.

use std::collections::HashMap;

use serde_json::Value;

pub trait Json {
    fn to_json(&self) -> Value;

    /// Returns whether the value is empty. Matchbox and Terraform write out every object, even an
    /// empty one.
    fn is_blank(&self) -> bool;

    /// Returns the first known key, at any depth, whose value had the wrong type.
    fn mistyped_key(&self) -> Option<&str> {
        None
    }
}

pub trait Part: Json + Default + PartialEq {
    fn fits(json: &Value) -> bool;

    /// Converts the JSON value. A value of the wrong type gives the default.
    fn from_json(json: Value) -> Self;

    /// Merges the children over this value. All children are passed at once, so that each list is
    /// indexed only once.
    fn merge(&mut self, mut children: Vec<Self>) {
        if let Some(last) = children.pop() {
            *self = last;
        }
    }

    /// Merges by appending. This is for the few lists whose entries are never matched by identity.
    fn concatenate(&mut self, children: Vec<Self>) {
        self.merge(children);
    }

    /// Returns the key that distinguishes this entry from the others in its list.
    fn identity(&self) -> Option<String> {
        None
    }

    /// Returns whether this entry, in a child config, removes the parent's matching entry.
    fn is_removal(&self) -> bool {
        false
    }
}

impl Json for String {
    fn to_json(&self) -> Value {
        self.as_str().into()
    }

    fn is_blank(&self) -> bool {
        self.is_empty()
    }
}

impl Part for String {
    fn fits(json: &Value) -> bool {
        json.is_string()
    }

    fn from_json(json: Value) -> Self {
        match json {
            Value::String(text) => text,
            _ => Self::new(),
        }
    }

    fn identity(&self) -> Option<String> {
        Some(self.clone())
    }
}

macro_rules! scalar {
    ($type:ty, $read:path) => {
        impl Json for $type {
            fn to_json(&self) -> Value {
                (*self).into()
            }

            fn is_blank(&self) -> bool {
                false
            }
        }

        impl Part for $type {
            fn fits(json: &Value) -> bool {
                $read(json).is_some()
            }

            fn from_json(json: Value) -> Self {
                $read(&json).unwrap_or_default()
            }
        }
    };
}

scalar!(bool, Value::as_bool);
scalar!(i64, Value::as_i64);

impl<T: Json> Json for Option<T> {
    fn to_json(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::to_json)
    }

    fn is_blank(&self) -> bool {
        self.as_ref().is_none_or(T::is_blank)
    }

    fn mistyped_key(&self) -> Option<&str> {
        self.as_ref()?.mistyped_key()
    }
}

impl<T: Part> Part for Option<T> {
    fn fits(json: &Value) -> bool {
        T::fits(json)
    }

    fn from_json(json: Value) -> Self {
        T::fits(&json).then(|| T::from_json(json))
    }

    fn merge(&mut self, children: Vec<Self>) {
        let mut values = self
            .take()
            .into_iter()
            .chain(children.into_iter().flatten());
        *self = values.next();
        if let Some(first) = self {
            first.merge(values.collect());
        }
    }
}

impl<T: Json> Json for Box<T> {
    fn to_json(&self) -> Value {
        T::to_json(self)
    }

    fn is_blank(&self) -> bool {
        T::is_blank(self)
    }

    fn mistyped_key(&self) -> Option<&str> {
        T::mistyped_key(self)
    }
}

/// This impl needs no `merge`: only spec 2 nests a struct in itself, and spec 2 is never merged.
impl<T: Part> Part for Box<T> {
    fn fits(json: &Value) -> bool {
        T::fits(json)
    }

    fn from_json(json: Value) -> Self {
        Self::new(T::from_json(json))
    }
}

impl<T: Json> Json for Vec<T> {
    fn to_json(&self) -> Value {
        self.iter().map(T::to_json).collect()
    }

    fn is_blank(&self) -> bool {
        self.is_empty()
    }

    fn mistyped_key(&self) -> Option<&str> {
        self.iter().find_map(T::mistyped_key)
    }
}

impl<T: Part> Part for Vec<T> {
    fn fits(json: &Value) -> bool {
        json.as_array()
            .is_some_and(|items| items.iter().all(T::fits))
    }

    fn from_json(json: Value) -> Self {
        match json {
            Value::Array(entries) => entries.into_iter().map(T::from_json).collect(),
            _ => Self::new(),
        }
    }

    fn merge(&mut self, children: Vec<Self>) {
        if children.is_empty() {
            return;
        }
        // Each slot holds an entry and the child entries to merge over it. A removed entry leaves
        // `None`.
        let mut entries: Vec<Option<(T, Self)>> = Vec::new();
        let mut positions: HashMap<String, usize> = HashMap::new();
        let inherited = self.drain(..).map(|entry| (entry, false));
        let added = children.into_iter().flatten().map(|entry| (entry, true));
        for (entry, is_from_child) in inherited.chain(added) {
            let identity = entry.identity();
            let position = identity.as_ref().and_then(|key| positions.get(key));
            match position
                .filter(|_| is_from_child)
                .map(|&index| &mut entries[index])
            {
                Some(slot @ Some(_)) if entry.is_removal() => *slot = None,
                Some(Some((_, later))) => later.push(entry),
                _ => {
                    positions.extend(identity.map(|key| (key, entries.len())));
                    entries.push(Some((entry, Self::new())));
                }
            }
        }
        for (mut entry, later) in entries.into_iter().flatten() {
            entry.merge(later);
            self.push(entry);
        }
    }

    fn concatenate(&mut self, children: Vec<Self>) {
        self.extend(children.into_iter().flatten());
    }
}
