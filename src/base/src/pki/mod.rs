//! Keys, certificates, their checks, and the TPM. This module stores no files and issues no
//! certificates.

pub mod authority;
pub mod leaf;
pub mod pins;
pub mod tpm;
pub mod validity;
