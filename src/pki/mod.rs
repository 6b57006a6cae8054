//! Keys, checks on certificates, and the issuers that sign them. `settings::IssuerSettings`
//! connects to an issuer, and `issuer::issue` gets a checked pair from it.
//! It stores nothing.

pub mod authority;
mod cfssl;
pub mod issuer;
pub mod leaf;
pub mod pins;
pub mod secrets;
pub mod server;
pub mod settings;
pub mod tpm;
pub mod validity;
