//! The two ways in which a command can fail. Each has its own exit status.

#[derive(Debug)]
pub enum Failure {
    /// The command stopped before it changed anything.
    Refused(anyhow::Error),
    /// The command may have changed something before it failed.
    Failed(anyhow::Error),
}

impl Failure {
    /// Returns the error, for callers that do not care whether anything was changed.
    pub fn into_error(self) -> anyhow::Error {
        let (Self::Refused(error) | Self::Failed(error)) = self;
        error
    }

    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Refused(_) => 2,
            Self::Failed(_) => 1,
        }
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Refused(error) => write!(formatter, "refused, nothing was changed: {error:#}"),
            Self::Failed(error) => write!(formatter, "{error:#}"),
        }
    }
}
