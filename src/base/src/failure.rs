//! The two ways in which a command fails, which callers tell apart by exit status.

#[derive(Debug)]
pub enum Failure {
    /// Nothing was changed.
    Refused(anyhow::Error),
    /// Something may have been.
    Failed(anyhow::Error),
}

impl Failure {
    /// For a caller to whom the difference does not matter.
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
