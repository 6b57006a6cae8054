//! Reads bits, most significant first. Reading past the end yields zeros, so callers must check
//! `position`.

#[derive(Clone, Copy)]
pub struct BitReader<'a> {
    bytes: &'a [u8],
    next_byte: usize,
    /// The unread bits, aligned to the most significant end.
    window: u64,
    available: u32,
}

impl<'a> BitReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            next_byte: 0,
            window: 0,
            available: 0,
        }
    }

    /// Makes at least 56 bits available.
    #[inline(always)]
    fn refill(&mut self) {
        self.window |= word_at(self.bytes, self.next_byte) >> self.available;
        self.next_byte += (63 - self.available as usize) / 8;
        self.available |= 56;
    }

    /// Returns the next 1 to 56 bits without consuming them. The bits must already be available.
    #[inline(always)]
    fn peek(&self, count: u32) -> u64 {
        self.window >> (64 - count)
    }

    #[inline(always)]
    fn skip(&mut self, count: u32) {
        self.window <<= count;
        self.available -= count;
    }

    /// Reads 1 to 56 bits.
    #[inline]
    pub fn read(&mut self, count: u32) -> u64 {
        if self.available < count {
            self.refill();
        }
        let value = self.peek(count);
        self.skip(count);
        value
    }

    #[inline]
    pub fn flag(&mut self) -> bool {
        self.read(1) == 1
    }

    /// Consumes and counts up to `max_count` consecutive one bits, and also consumes the bit after
    /// them.
    #[inline]
    pub fn ones(&mut self, max_count: u32) -> u32 {
        self.refill();
        let count = self.window.leading_ones().min(max_count);
        self.skip(count + 1);
        count
    }

    /// How many bits have been read.
    pub fn position(&self) -> usize {
        self.next_byte * 8 - self.available as usize
    }
}

/// Returns the big-endian word at `index`, padded with zeros past the end of `bytes`.
#[inline(always)]
pub fn word_at(bytes: &[u8], index: usize) -> u64 {
    let rest = bytes.get(index..).unwrap_or_default();
    match rest.first_chunk() {
        Some(word) => u64::from_be_bytes(*word),
        None => short_word(rest),
    }
}

#[cold]
fn short_word(rest: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..rest.len()].copy_from_slice(rest);
    u64::from_be_bytes(word)
}
