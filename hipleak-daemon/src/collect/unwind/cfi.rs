//! Steps from a function to its caller, by the row of `.eh_frame` for one address.

use gimli::{
    CfaRule, Encoding, EndianSlice, EvaluationResult, LittleEndian, Location, Register,
    RegisterRule, UnwindContext, UnwindExpression, Value, X86_64,
};

use super::Stack;
use crate::collect::elf::file::Elf;

const MAX_EXPRESSION: usize = 32;

/// The registers that compilers use to find a frame.
#[derive(Clone, Copy)]
pub struct Registers {
    pub ip: u64,
    sp: u64,
    bp: Option<u64>,
}

impl Registers {
    pub fn of(stack: &Stack) -> Self {
        Self {
            ip: stack.ip,
            sp: stack.sp,
            bp: Some(stack.bp),
        }
    }

    fn get(self, register: Register) -> Option<u64> {
        match register {
            X86_64::RSP => Some(self.sp),
            X86_64::RBP => self.bp,
            _ => None,
        }
    }
}

pub struct Rule {
    /// The canonical frame address: the caller's stack pointer.
    frame: Address,
    return_address: Address,
    /// Where the caller's `rbp` was saved, if it was.
    bp: Option<Address>,
}

enum Address {
    FromRegister(Register, i64),
    FromFrame(i64),
    /// Functions that realign their stack need a DWARF expression.
    Computed(Box<[u8]>),
    Unknown,
}

impl Rule {
    /// What its three expressions can take.
    pub const MAX_HEAP: usize = 3 * MAX_EXPRESSION;

    pub fn read(elf: &Elf, address: u64) -> Option<Self> {
        let frames = elf.call_frames(address)?;
        let (section, entry) = (frames.section(), frames.entry()?);
        // Above a signal handler is an interrupted instruction, not a call.
        if entry.is_signal_trampoline() {
            return None;
        }
        let mut context = UnwindContext::new();
        let row = entry
            .unwind_info_for_address(&section, &frames.bases, &mut context, address)
            .ok()?;
        let computed = |expression: UnwindExpression<usize>| match expression.get(&section) {
            Ok(code) if code.0.len() <= MAX_EXPRESSION => Address::Computed(code.0.slice().into()),
            _ => Address::Unknown,
        };
        let saved = |register| match row.register(register)? {
            RegisterRule::SameValue => None,
            RegisterRule::Offset(offset) => Some(Address::FromFrame(offset)),
            RegisterRule::Expression(expression) => Some(computed(expression)),
            _ => Some(Address::Unknown),
        };
        Some(Self {
            frame: match *row.cfa() {
                CfaRule::RegisterAndOffset { register, offset } => {
                    Address::FromRegister(register, offset)
                }
                CfaRule::Expression(expression) => computed(expression),
            },
            return_address: saved(X86_64::RA)?,
            bp: saved(X86_64::RBP),
        })
    }

    /// `None` at the outermost frame, and where the copy of the stack ends.
    pub fn caller(&self, registers: Registers, stack: &Stack) -> Option<Registers> {
        let frame = self.frame.resolve(registers, None, stack)?;
        let load = |saved: &Address| word(stack, saved.resolve(registers, Some(frame), stack)?);
        let caller = Registers {
            ip: load(&self.return_address)?,
            sp: frame,
            bp: self.bp.as_ref().map_or(registers.bp, load),
        };
        (caller.ip != 0 && caller.sp > registers.sp).then_some(caller)
    }
}

impl Address {
    fn resolve(&self, registers: Registers, frame: Option<u64>, stack: &Stack) -> Option<u64> {
        match self {
            Self::FromRegister(base, offset) => registers.get(*base)?.checked_add_signed(*offset),
            Self::FromFrame(offset) => frame?.checked_add_signed(*offset),
            Self::Computed(code) => evaluate(code, registers, frame, stack),
            Self::Unknown => None,
        }
    }
}

fn evaluate(code: &[u8], registers: Registers, frame: Option<u64>, stack: &Stack) -> Option<u64> {
    let mut run = gimli::Expression(EndianSlice::new(code, LittleEndian)).evaluation(Encoding {
        address_size: 8,
        format: gimli::Format::Dwarf32,
        version: 4,
    });
    run.set_max_iterations(64);
    if let Some(frame) = frame {
        run.set_initial_value(frame);
    }
    let mut state = run.evaluate();
    loop {
        state = match state.ok()? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresRegister { register, .. } => {
                run.resume_with_register(Value::Generic(registers.get(register)?))
            }
            EvaluationResult::RequiresMemory {
                address, size: 8, ..
            } => run.resume_with_memory(Value::Generic(word(stack, address)?)),
            _ => return None,
        };
    }
    match run.as_result().first()?.location {
        Location::Address { address } => Some(address),
        _ => None,
    }
}

fn word(stack: &Stack, address: u64) -> Option<u64> {
    let at = usize::try_from(address.checked_sub(stack.sp)?).ok()?;
    Some(u64::from_le_bytes(*stack.bytes.get(at..)?.first_chunk()?))
}
