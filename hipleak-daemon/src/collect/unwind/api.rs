//! Names the runtime's entry point that a `call` instruction calls.
//!
//! HIP's exports end in a tail jump, so they are on no stack, and the functions behind them have
//! no symbols. The caller's instruction still leads to a GOT entry, which has a name.

use iced_x86::{Code, Decoder, DecoderOptions, Register};

use super::demangle;
use crate::catalog::Runtime;
use crate::collect::elf::file::Elf;

pub fn called_before(elf: &Elf, return_address: u64) -> Option<(String, Runtime)> {
    let bytes = elf.loaded(return_address.checked_sub(6)?, 6).ok()?;
    let (opcode, distance) = bytes.split_last_chunk()?;
    let target = return_address.wrapping_add_signed(i32::from_le_bytes(*distance).into());
    let slot = match opcode {
        // call *slot(%rip)
        [0xff, 0x15] => target,
        // call stub
        [_, 0xe8] => slot_of_stub(elf, target)?,
        _ => return None,
    };
    let name = elf.symbol_bound_to(slot)?;
    Some((demangle::readable(&name), runtime_of(&name)?))
}

/// The GOT entry that a stub in `.plt`, `.plt.sec` or `.plt.got` jumps through.
fn slot_of_stub(elf: &Elf, stub: u64) -> Option<u64> {
    let code = elf.loaded(stub, 16).ok()?;
    // The mold linker first loads the stub's number into r11.
    let jump = Decoder::with_ip(64, &code, stub, DecoderOptions::NONE)
        .into_iter()
        .find(|step| step.code() != Code::Endbr64 && step.op0_register() != Register::R11D)?;
    (jump.code() == Code::Jmp_rm64 && jump.is_ip_rel_memory_operand())
        .then(|| jump.ip_rel_memory_address())
}

/// The case of the next letter tells `hipFree` from `hipblasCreate`, and `clFinish` from `close`.
fn runtime_of(function: &[u8]) -> Option<Runtime> {
    match function {
        [b'h', b's', b'a', b'_', ..] => Some(Runtime::Hsa),
        [b'h', b'i', b'p', b'A'..=b'Z', ..] => Some(Runtime::Hip),
        [b'c', b'l', b'A'..=b'Z', ..] => Some(Runtime::OpenCl),
        [b'c', b'u', b'A'..=b'Z', ..] => Some(Runtime::Cuda),
        _ => None,
    }
}
