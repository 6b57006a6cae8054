//! Keys, certificates, the checks on them, and the TPM. Nothing here stores a file or signs.

pub mod authority;
pub mod leaf;
pub mod pins;
pub mod tpm;
pub mod validity;
