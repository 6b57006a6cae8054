//! What one row of the table of settings says.

pub struct Setting {
    /// A key inside a map has the map's key before it, with a dot.
    pub name: &'static str,
    pub form: Form,
    pub reader: Reader,
    pub scope: Scope,
    pub merge: Merge,
    pub secrecy: Secrecy,
    pub takes: ChangeTakes,
    /// Empty if leaving the key out simply leaves the thing out.
    pub default: &'static str,
    pub description: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Text,
    Switch,
    /// A list, or one value that stands for a list of one.
    List,
    Map,
    /// One of these words, in any letter case.
    Choice(&'static [&'static str]),
    /// It has several forms, which its description gives.
    Any,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    /// Every node. The cluster file passes it on as it was written.
    Node,
    /// The same, for controllers only.
    Controller,
    /// Every node, but the cluster file works out the value that the node gets.
    Derived,
    /// The code that decides what a machine is installed with.
    Installer,
    /// The same, but snippets are translated once and shared between machines.
    Snippets,
    /// glowplug-server only.
    Server,
    /// The cluster file's own structure.
    File,
    /// The reader of the map that it lies in.
    Parent,
    /// It is accepted, and has no effect.
    Nobody,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The top of the cluster file, a class or a machine.
    Anywhere,
    /// Only the top of the cluster file.
    Top,
    /// Only a machine.
    Machine,
    /// Only the top, because all nodes must agree on it. They may differ during a rollout.
    AllNodes,
    /// As `AllNodes`, and a new controller joins only controllers that have the same value.
    AllNodesBeforeJoining,
    /// Only a node's own settings.
    NodeOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    /// Lists add up, maps merge, and a single value replaces what it inherits.
    Combine,
    /// As `Combine`, but a single value is added as a list of one.
    Append,
    /// As `Append`, and a machine's own list never replaces the cluster's.
    AlwaysAppend,
    /// As `Combine`, and a blank value takes back what is inherited.
    Clearable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Secrecy {
    Public,
    /// It holds URLs, which may have a login.
    MayHaveLogin,
    /// Its value is never shown. Its reader decides whether it may be served.
    Hidden,
    /// Its value is never shown, and never served.
    Secret,
}

/// What brings a changed value to a running machine, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ChangeTakes {
    /// It matters only to the server, to the next install, or with the next rollout.
    Nothing,
    Rollout,
    /// A rollout that drains the node first.
    Drain,
    Reinstall,
    /// Running pods depend on the value, so only a new cluster can have another.
    Impossible,
}

impl Setting {
    pub(super) const fn new(
        reader: Reader,
        name: &'static str,
        form: Form,
        takes: ChangeTakes,
    ) -> Self {
        Self {
            name,
            form,
            reader,
            scope: Scope::Anywhere,
            merge: Merge::Combine,
            secrecy: Secrecy::Public,
            takes,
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

    /// Whether it ends up in a node's settings file.
    pub fn is_for_nodes(&self) -> bool {
        matches!(
            self.reader,
            Reader::Node | Reader::Controller | Reader::Derived
        )
    }
}
