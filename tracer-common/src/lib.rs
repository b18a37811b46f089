//! The structs that cross between the kernel programs and the user side.
#![no_std]
