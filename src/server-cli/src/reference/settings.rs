//! Generates the manual's reference page for settings.

use glowplug_cluster::settings::{ChangeRequires, Form, Reader, Scope, Setting, TABLE};

const INTRODUCTION: &str = "# Settings

These are the keys of [the cluster file](cluster-file.md) and of [a node's own settings](node.md#settings).

- **Where** is where you can set the key in the cluster file. \"Anywhere\" means at the top of the file, in a
  [class](cluster-file.md#classes) or on a machine. \"All nodes\" means only at the top, because every node must have the
  same value.
- **A change needs** is what applies a new value to a running machine: a [rollout](rollouts.md) or a
  [reinstall](../how-it-works/safety.md#erasing-a-disk). \"Nothing\" means that the key affects only the server or the next
  install.
";

const SECTIONS: [(&str, &[Reader]); 6] = [
    ("The cluster and its machines", &[Reader::File]),
    ("The server", &[Reader::Server]),
    ("Installing", &[Reader::Installer, Reader::Snippets]),
    ("Every node", &[Reader::Derived, Reader::Node]),
    ("Controllers", &[Reader::Controller]),
    ("Ignored keys", &[Reader::Nobody]),
];

fn line(setting: &Setting) -> String {
    let place = match setting.scope {
        Scope::Anywhere => "Anywhere",
        Scope::Top => "Top",
        Scope::BelowTop => "Class or machine",
        Scope::Machine => "Machine",
        Scope::AllNodes | Scope::AllNodesBeforeJoining => "All nodes",
        Scope::NodeOnly => "Only in a node's settings file",
    };
    let requirement = match setting.change_requires {
        ChangeRequires::Nothing => "Nothing",
        ChangeRequires::Rollout => "A rollout",
        ChangeRequires::Drain => "A rollout with a drain",
        ChangeRequires::Reboot => "A rollout that [may reboot](system-changes.md)",
        ChangeRequires::Reinstall => "A reinstall",
        ChangeRequires::Impossible => "A new cluster",
    };
    let choices = match setting.form {
        Form::Choice(words) => format!(" One of `{}`.", words.join("`, `")),
        _ => String::new(),
    };
    let Setting {
        name,
        default,
        description,
        ..
    } = setting;
    format!("| `{name}` | {description}{choices} | {default} | {place} | {requirement} |\n")
}

#[test]
fn the_reference_of_settings_is_current() {
    let mut page = INTRODUCTION.to_owned();
    for (title, readers) in SECTIONS {
        page += &format!(
            "\n## {title}\n\n| Key | Meaning | Default | Where | A change needs |\n|---|---|---|---|---|\n"
        );
        for reader in readers {
            page.extend(
                TABLE
                    .iter()
                    .filter(|setting| setting.reader == *reader)
                    .map(line),
            );
        }
    }
    for setting in TABLE {
        assert!(
            setting.description.ends_with('.'),
            "{} has no description",
            setting.name
        );
    }
    super::assert_current("settings.md", &page);
}
