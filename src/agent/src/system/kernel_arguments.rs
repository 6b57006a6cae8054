//! The kernel arguments to add to a machine, and to take from it.

use glowplug_base::sys::cmdline;

use super::difference::Difference;

#[derive(Default)]
pub struct ArgumentChange {
    pub added: Vec<String>,
    pub removed: Vec<String>,
}

impl ArgumentChange {
    pub fn of(Difference { old, new, .. }: &Difference) -> anyhow::Result<Self> {
        let only_in = |one: &[String], other: &[String]| -> Vec<String> {
            let unshared = one.iter().filter(|argument| !other.contains(argument));
            let words = unshared.flat_map(|argument| argument.split_whitespace());
            words.map(str::to_owned).collect()
        };
        let mut change = Self {
            added: only_in(&new.kernel_arguments, &old.kernel_arguments),
            removed: only_in(&old.kernel_arguments, &new.kernel_arguments),
        };
        (change.removed).append(&mut only_in(
            &new.forbidden_arguments,
            &old.forbidden_arguments,
        ));
        anyhow::ensure!(
            cmdline::is_safe_for_grub(&change.added.concat()),
            "kernel_arguments: {}",
            cmdline::GRUB_UNSAFE_REASON
        );
        Ok(change)
    }

    pub fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty()
    }
}
