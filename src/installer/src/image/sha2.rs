//! Adapts SHA-256 and SHA-512 from AWS-LC to the interface of the OpenPGP library. Hashing is the
//! only serial stage of an install, and the library's own hashes are at least a third slower.

use aws_lc_rs::digest::{Algorithm, Context};
use sha2::digest::{DynDigest, InvalidBufferSize};

#[derive(Clone)]
pub struct Sha2(Context);

impl Sha2 {
    pub fn new(algorithm: &'static Algorithm) -> Self {
        Self(Context::new(algorithm))
    }
}

impl DynDigest for Sha2 {
    fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finalize_into(self, digest: &mut [u8]) -> Result<(), InvalidBufferSize> {
        (digest.len() == self.output_size())
            .then(|| digest.copy_from_slice(self.0.finish().as_ref()))
            .ok_or(InvalidBufferSize)
    }

    fn finalize_into_reset(&mut self, digest: &mut [u8]) -> Result<(), InvalidBufferSize> {
        let fresh = Self::new(self.0.algorithm());
        std::mem::replace(self, fresh).finalize_into(digest)
    }

    fn reset(&mut self) {
        *self = Self::new(self.0.algorithm());
    }

    fn output_size(&self) -> usize {
        self.0.algorithm().output_len()
    }

    fn box_clone(&self) -> Box<dyn DynDigest> {
        Box::new(self.clone())
    }
}
