//! Copying and clearing structs a word at a time. Plain assignment may become a call to `memmove`
//! or `memset`, which here are byte loops that the verifier must walk too.

#[inline(always)]
pub fn copy<T: Copy>(into: &mut T, from: &T) {
    const { assert!(align_of::<T>() == 8) };
    for word in 0..size_of::<T>() / 8 {
        // SAFETY: both are whole, aligned words within a `T`.
        unsafe {
            let value = (&raw const *from).cast::<u64>().add(word).read_volatile();
            (&raw mut *into)
                .cast::<u64>()
                .add(word)
                .write_volatile(value);
        }
    }
}

/// The `Default` of every shared struct is all zeros.
#[inline(always)]
pub fn clear<T: Default>(value: &mut T) {
    const { assert!(align_of::<T>() == 8) };
    for word in 0..size_of::<T>() / 8 {
        // SAFETY: it is a whole, aligned word within a `T`.
        unsafe { (&raw mut *value).cast::<u64>().add(word).write_volatile(0) };
    }
}
