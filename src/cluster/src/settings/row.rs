//! The columns of the table of settings.

pub struct Setting {
    /// The key. A key inside a map is written as `map.key`.
    pub name: &'static str,
    pub form: Form,
    pub reader: Reader,
    pub scope: Scope,
    pub merge: Merge,
    pub secrecy: Secrecy,
    pub change_requires: ChangeRequires,
    /// The default, as the manual shows it. Empty if the setting has no default value.
    pub default: &'static str,
    pub description: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Text,
    Switch,
    /// A list. A single value is read as a list of one.
    List,
    Map,
    /// One of these words, in any letter case.
    Choice(&'static [&'static str]),
    /// The value has several possible forms, which the setting's description lists.
    Any,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    /// Every node reads the setting. Its value is copied from the cluster file unchanged.
    Node,
    /// Only controllers read the setting. Its value is copied from the cluster file unchanged.
    Controller,
    /// Every node reads the setting, but its value is computed from the cluster file.
    Derived,
    /// The code that builds a machine's install config reads the setting.
    Installer,
    /// Like `Installer`, except that snippets are translated once and shared between machines.
    Snippets,
    /// Only glowplug-server reads the setting.
    Server,
    /// The key is part of the cluster file's structure, so the file's parser reads it.
    File,
    /// The key is inside a map, and has the same reader as that map.
    Parent,
    /// The key is accepted, but has no effect.
    Nobody,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// At the top of the cluster file, in a class, or on a machine.
    Anywhere,
    /// Only at the top of the cluster file.
    Top,
    /// In a class, or on a machine.
    BelowTop,
    /// Only on a machine.
    Machine,
    /// Only at the top, because all nodes must have the same value, except during a rollout.
    AllNodes,
    /// Like `AllNodes`. In addition, a new controller may join only if the running controllers
    /// already have the same value.
    AllNodesBeforeJoining,
    /// Only in a node's settings file, and never in the cluster file.
    NodeOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    /// Lists are concatenated, maps are merged, and a single value replaces the inherited one.
    Combine,
    /// Like `Combine`, except that a single value is appended as a list of one.
    Append,
    /// Like `Append`. In addition, `replace` cannot drop the inherited list.
    AlwaysAppend,
    /// Like `Combine`. In addition, a blank value clears the inherited one.
    Clearable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Secrecy {
    Public,
    /// The value holds URLs, which may contain a user name and password.
    MayHaveLogin,
    /// The value is never printed. The setting's reader decides whether it may be served to
    /// machines.
    Hidden,
    /// The value is never printed, and never served to machines.
    Secret,
}

/// What it takes to apply a changed value to a running machine, from least to most disruptive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ChangeRequires {
    /// The value affects only the server or the next install, or it goes along with the next
    /// rollout.
    Nothing,
    Rollout,
    /// A rollout that drains the node first.
    Drain,
    /// A rollout that may have to drain and reboot the node.
    Reboot,
    Reinstall,
    /// Running pods depend on the value, so changing it requires a new cluster.
    Impossible,
}

impl Setting {
    pub(super) const fn new(
        reader: Reader,
        name: &'static str,
        form: Form,
        change_requires: ChangeRequires,
    ) -> Self {
        Self {
            name,
            form,
            reader,
            scope: Scope::Anywhere,
            merge: Merge::Combine,
            secrecy: Secrecy::Public,
            change_requires,
            default: "",
            description: "",
        }
    }

    pub(super) const fn scope(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    pub(super) const fn merge(self, merge: Merge) -> Self {
        Self { merge, ..self }
    }

    pub(super) const fn secrecy(self, secrecy: Secrecy) -> Self {
        Self { secrecy, ..self }
    }

    pub(super) const fn default(self, default: &'static str) -> Self {
        Self { default, ..self }
    }

    pub(super) const fn about(self, description: &'static str) -> Self {
        Self {
            description,
            ..self
        }
    }

    pub fn must_agree(&self) -> bool {
        matches!(self.scope, Scope::AllNodes | Scope::AllNodesBeforeJoining)
    }

    /// Whether the setting is written to a node's settings file.
    pub fn is_for_nodes(&self) -> bool {
        matches!(
            self.reader,
            Reader::Node | Reader::Controller | Reader::Derived
        )
    }
}
