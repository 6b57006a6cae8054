//! A component's default flags, and the user's overrides.

use std::collections::BTreeMap;

/// The keys of `extra_args`. The first three are the static pods.
pub const COMPONENTS: [&str; 6] = [
    "kube_apiserver",
    "kube_controller_manager",
    "kube_scheduler",
    "kube_proxy",
    "kubelet",
    "etcd",
];

/// Maps a flag's name, without its dashes, to its values. An empty list removes the flag.
pub type Overrides = BTreeMap<String, Vec<String>>;

#[derive(Clone, Default)]
pub struct ExtraArgs(pub BTreeMap<&'static str, Overrides>);

impl ExtraArgs {
    pub fn of(&self, component: &str) -> &Overrides {
        static NONE: Overrides = Overrides::new();
        self.0.get(component).unwrap_or(&NONE)
    }
}

pub struct Flags(pub Vec<(String, String)>);

impl Flags {
    pub fn merged(defaults: Vec<(&str, String)>, overrides: &Overrides) -> Self {
        let kept = defaults
            .into_iter()
            .filter(|(name, _)| !overrides.contains_key(*name))
            .map(|(name, value)| (name.to_owned(), value));
        let added = overrides
            .iter()
            .flat_map(|(name, values)| values.iter().map(|value| (name.clone(), value.clone())));
        Self(kept.chain(added).collect())
    }

    /// Returns the flag's effective value, which is the last one.
    pub fn get(&self, name: &str) -> Option<&str> {
        let (_, value) = self.0.iter().rfind(|(flag, _)| flag == name)?;
        Some(value)
    }

    pub fn words(&self) -> impl Iterator<Item = String> {
        self.0
            .iter()
            .map(|(name, value)| format!("--{name}={value}"))
    }

    /// Builds a container's command. The kubelet expands `$(NAME)` in a command, so the user's
    /// values are escaped to keep them literal.
    pub fn command(
        program: &str,
        defaults: Vec<(&str, String)>,
        overrides: &Overrides,
    ) -> Vec<String> {
        let escape_all =
            |values: &Vec<String>| values.iter().map(|value| escape_variables(value)).collect();
        let overrides = overrides
            .iter()
            .map(|(name, values)| (name.clone(), escape_all(values)))
            .collect();
        let flags = Self::merged(defaults, &overrides);
        [program.to_owned()]
            .into_iter()
            .chain(flags.words())
            .collect()
    }
}

/// Parses a boolean as Go's programs do in their flags.
pub fn boolean(input: &str) -> Option<bool> {
    match input {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

fn escape_variables(value: &str) -> String {
    if value.contains("$(") || value.contains("$$") {
        value.replace('$', "$$")
    } else {
        value.to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overrides_can_replace_remove_or_repeat_a_flag_and_are_not_expanded() {
        let defaults = ["a", "b", "c"].map(|name| (name, "$(POD_IP)".to_owned()));
        let overrides =
            [("b", &[][..]), ("c", &["$(POD_IP)", "^x$"]), ("d", &[""])].map(|(name, values)| {
                let values = values.iter().map(|&value| value.to_owned());
                (name.to_owned(), values.collect())
            });
        assert_eq!(
            Flags::command("x", defaults.into(), &overrides.into()),
            ["x", "--a=$(POD_IP)", "--c=$$(POD_IP)", "--c=^x$", "--d="]
        );
    }
}
