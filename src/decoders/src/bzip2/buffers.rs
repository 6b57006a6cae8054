//! The buffers that hold a block's symbols.

/// The maximum number of symbols in a block, which level 9 reaches.
pub const MAX_SYMBOLS: usize = 900_000;
/// Buffers indexed by symbol have a power-of-two size, so that a mask replaces the bounds check.
pub const SYMBOL_SLOTS: usize = 1 << 20;

/// A zeroed array on the heap, whose pages become resident only when they are used.
pub fn zeroed<T: Clone + Default, const N: usize>() -> Box<[T; N]> {
    match vec![T::default(); N].into_boxed_slice().try_into() {
        Ok(array) => array,
        Err(_) => unreachable!("the vector has N elements"),
    }
}
