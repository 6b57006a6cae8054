//! Detects kernel arguments that YAML splits by accident. YAML reads `[a=b,c]` as two items, but
//! the author most likely meant one value that contains a comma.

use std::collections::HashSet;

use glowplug_base::text;
use glowplug_base::yaml::{Content, Field};

/// The commas in a file that have no space on either side. Each entry holds the line number and the
/// text to the left and right.
pub struct TightCommas<'a>(HashSet<(u64, &'a str, &'a str)>);

impl<'a> TightCommas<'a> {
    pub fn of(source: &'a str) -> Self {
        let mut commas = HashSet::new();
        for (line, text) in (1..).zip(source.lines()) {
            for word in text
                .split(is_word_boundary)
                .filter(|word| word.contains('='))
            {
                commas.extend(
                    word.split(',')
                        .zip(word.split(',').skip(1))
                        .map(|(left, right)| (line, left, right)),
                );
            }
        }
        Self(commas)
    }

    /// Checks the `kernel_args` of the cluster, a class or a machine.
    pub fn check_kernel_args(&self, owner: &Field<'_>) {
        let Some(field) = owner.get("kernel_args") else {
            return;
        };
        let Content::List(items) = &field.node.content else {
            return;
        };
        for (before, after) in items.iter().zip(items.iter().skip(1)) {
            let (Content::Scalar { text: left, .. }, Content::Scalar { text: right, .. }) =
                (&before.content, &after.content)
            else {
                continue;
            };
            let (left, right) = (
                left.rsplit(is_word_boundary).next().unwrap_or_default(),
                right.split(is_word_boundary).next().unwrap_or_default(),
            );
            if !left.contains('=')
                || right.starts_with("glowplug.")
                || !self.0.contains(&(after.line, left, right))
            {
                continue;
            }
            let cause = format!(
                "YAML splits {},{} at the comma",
                text::excerpt(left),
                text::excerpt(right)
            );
            if left
                .to_lowercase()
                .replace('_', "-")
                .starts_with("glowplug.keep-partition=")
                && !right.contains('=')
            {
                field.reject(format_args!(
                    "{cause}; give glowplug.keep-partition once for each label"
                ));
            } else {
                field.warnings().add(format_args!(
                    "line {}: kernel_args: {cause}; put quotes around one argument, or a space between two",
                    after.line));
            }
        }
    }
}

fn is_word_boundary(letter: char) -> bool {
    letter.is_whitespace() || "[]{}\"'".contains(letter)
}
