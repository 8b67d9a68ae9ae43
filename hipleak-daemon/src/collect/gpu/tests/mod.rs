//! Tests on fixture trees in the kernel's formats.

pub mod amdgpu;
