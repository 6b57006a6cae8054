//! A program's flags, and the user's changes to them.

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

/// Each flag's values, without its dashes. No value at all removes the flag.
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
    pub fn merged(own: Vec<(&str, String)>, overrides: &Overrides) -> Self {
        let kept = own
            .into_iter()
            .filter(|(name, _)| !overrides.contains_key(*name))
            .map(|(name, value)| (name.to_owned(), value));
        let added = overrides
            .iter()
            .flat_map(|(name, values)| values.iter().map(|value| (name.clone(), value.clone())));
        Self(kept.chain(added).collect())
    }

    /// The value that counts.
    pub fn get(&self, name: &str) -> Option<&str> {
        let (_, value) = self.0.iter().rfind(|(own, _)| own == name)?;
        Some(value)
    }

    pub fn words(&self) -> impl Iterator<Item = String> {
        self.0
            .iter()
            .map(|(name, value)| format!("--{name}={value}"))
    }

    /// A container's command. The kubelet expands `$(NAME)` in it, but not in what the user wrote.
    pub fn command(program: &str, own: Vec<(&str, String)>, overrides: &Overrides) -> Vec<String> {
        let literal = |values: &Vec<String>| values.iter().map(|own| unexpanded(own)).collect();
        let overrides = overrides
            .iter()
            .map(|(name, values)| (name.clone(), literal(values)))
            .collect();
        let flags = Self::merged(own, &overrides);
        [program.to_owned()]
            .into_iter()
            .chain(flags.words())
            .collect()
    }
}

fn unexpanded(value: &str) -> String {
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
    fn overrides_replace_remove_and_repeat_and_stay_text() {
        let own = ["a", "b", "c"].map(|name| (name, "$(POD_IP)".to_owned()));
        let overrides =
            [("b", &[][..]), ("c", &["$(POD_IP)", "^x$"]), ("d", &[""])].map(|(name, values)| {
                let values = values.iter().map(|&value| value.to_owned());
                (name.to_owned(), values.collect())
            });
        assert_eq!(
            Flags::command("x", own.into(), &overrides.into()),
            ["x", "--a=$(POD_IP)", "--c=$$(POD_IP)", "--c=^x$", "--d="]
        );
    }
}
