//! SHA-512 from AWS-LC, in the form that the OpenPGP library takes. Flatcar signs with it, the hash
//! is an install's one serial stage, and the library's own is a third slower.

use aws_lc_rs::digest::{Context, SHA512, SHA512_OUTPUT_LEN};
use sha2::digest::{DynDigest, InvalidBufferSize};

#[derive(Clone)]
pub struct Sha512(Context);

impl Default for Sha512 {
    fn default() -> Self {
        Self(Context::new(&SHA512))
    }
}

impl DynDigest for Sha512 {
    fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finalize_into(self, digest: &mut [u8]) -> Result<(), InvalidBufferSize> {
        (digest.len() == SHA512_OUTPUT_LEN)
            .then(|| digest.copy_from_slice(self.0.finish().as_ref()))
            .ok_or(InvalidBufferSize)
    }

    fn finalize_into_reset(&mut self, digest: &mut [u8]) -> Result<(), InvalidBufferSize> {
        std::mem::take(self).finalize_into(digest)
    }

    fn reset(&mut self) {
        *self = Self::default();
    }

    fn output_size(&self) -> usize {
        SHA512_OUTPUT_LEN
    }

    fn box_clone(&self) -> Box<dyn DynDigest> {
        Box::new(self.clone())
    }
}
