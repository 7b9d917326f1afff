//! A pickle's opcodes with their operands, and the values that the simplest of them stand for.

use std::io::{self, BufRead, Read};

use super::Value;

const MAX_OPCODES: u64 = 400_000_000;
/// Of the module or the name of a global.
const MAX_NAME_BYTES: usize = 1024;

pub(super) struct Opcodes<'a, R> {
    pub stream: &'a mut R,
    /// The text or digits of the last opcode.
    pub payload: Vec<u8>,
}

impl<R: BufRead> Opcodes<'_, R> {
    fn unsigned<const WIDTH: usize>(&mut self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.stream.read_exact(&mut bytes[..WIDTH])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn counted<const WIDTH: usize>(&mut self) -> io::Result<u64> {
        let len = self.unsigned::<WIDTH>()?;
        self.payload.clear();
        // The buffer grows only with what is really there, whatever length is claimed.
        let mut operand = self.stream.by_ref().take(len);
        if (operand.read_to_end(&mut self.payload)? as u64) < len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(len)
    }

    /// The module and name of a global. Returns the length of the first line.
    fn two_lines(&mut self) -> io::Result<u64> {
        self.payload.clear();
        let first = self.stream.read_until(b'\n', &mut self.payload)?;
        self.stream.read_until(b'\n', &mut self.payload)?;
        Ok(first as u64)
    }

    /// The next opcode and its number. The opcodes are named where they are carried out.
    pub fn next(&mut self) -> Result<(u8, u64), String> {
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::UnexpectedEof => "the pickle is truncated".to_owned(),
            _ => error.to_string(),
        };
        let opcode = self.unsigned::<1>().map_err(failed)? as u8;
        let number = match opcode {
            0x80 | b'K' | b'q' | b'h' => self.unsigned::<1>(),
            b'M' => self.unsigned::<2>(),
            b'J' | b'r' | b'j' => self.unsigned::<4>(),
            0x95 | b'G' => self.unsigned::<8>(),
            0x8a | 0x8c | b'C' | b'U' => self.counted::<1>(),
            0x8b | b'X' | b'B' | b'T' => self.counted::<4>(),
            0x8d | 0x8e | 0x96 => self.counted::<8>(),
            b'c' => self.two_lines(),
            b'.' | b'(' | b')' | b']' | b'}' | b'0' | b'1' | b'N' | b'Q' | b'R' => Ok(0),
            b'a' | b'b' | b'e' | b's' | b't' | b'u' => Ok(0),
            0x81 | 0x85..=0x89 | 0x8f..=0x91 | 0x93 | 0x94 => Ok(0),
            _ => {
                return Err(format!(
                    "the pickle is damaged or unsupported (at opcode {opcode:#04x})"
                ));
            }
        };
        Ok((opcode, number.map_err(failed)?))
    }

    /// A bit for each slot of the memo, set if the pickle ever fetches it.
    pub fn fetched_slots(&mut self) -> Result<Vec<u64>, String> {
        let mut fetched = Vec::new();
        for seen in 0..MAX_OPCODES {
            match self.next()? {
                (b'.', _) => return Ok(fetched),
                (b'h' | b'j', slot) if slot <= seen => {
                    let word = (slot / 64) as usize;
                    fetched.resize(fetched.len().max(word + 1), 0);
                    fetched[word] |= 1 << (slot % 64);
                }
                _ => {}
            }
        }
        Err(past_limit(MAX_OPCODES, "operations"))
    }
}

pub(super) fn past_limit(limit: u64, of_what: &str) -> String {
    format!("the pickle passes the limit of {limit} {of_what}")
}

/// The number whose lowest bytes are `digits`, with the bits of `high` above them.
pub(super) fn little_endian(high: i64, digits: &[u8]) -> i64 {
    let digits = digits.iter().map(|&byte| i64::from(byte));
    digits.rfold(high, |number, byte| number << 8 | byte)
}

/// The same in two's complement.
pub(super) fn signed(digits: &[u8]) -> i64 {
    let is_negative = digits.last().is_some_and(|&last| (last as i8) < 0);
    little_endian(-i64::from(is_negative), digits)
}

fn global(payload: &[u8], first_line: usize) -> Option<Value> {
    let (module, name) = payload.split_at_checked(first_line)?;
    let [module, name] = [module, name].map(|line| {
        let line = str::from_utf8(line).ok()?.strip_suffix('\n')?;
        (line.len() < MAX_NAME_BYTES).then_some(line)
    });
    Some(Value::global(module?, name?))
}

/// The value of an opcode that takes nothing from the stack.
pub(super) fn literal(opcode: u8, number: u64, payload: &[u8]) -> Option<Value> {
    Some(match opcode {
        b'N' /* NONE */ => Value::None,
        0x88 | 0x89 /* NEWTRUE, NEWFALSE */ => Value::Bool(opcode == 0x88),
        b'K' | b'M' /* BININT1, BININT2 */ => number.into(),
        b'J' /* BININT */ => Value::Int((number as i32).into()),
        0x8a | 0x8b /* LONG1, LONG4 */ if payload.len() > size_of::<i64>() => Value::LongInt(payload.into()),
        0x8a | 0x8b => Value::Int(signed(payload)),
        b'G' /* BINFLOAT */ => Value::Float(f64::from_bits(number.swap_bytes())),
        b'C' | b'B' | 0x8e | 0x96 /* the kinds of bytes */ => Value::Bytes(payload.into()),
        b'c' /* GLOBAL */ => global(payload, number as usize)?,
        _ => return None,
    })
}
