//! Reading a pickle from a stream.
//!
//! Python remembers every object of a pickle, in case a later one refers to it. A first pass finds
//! the few that are referred to, so that the rest can be freed as soon as the caller has folded
//! them into something smaller.

use std::collections::HashMap;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Form, Node, Value};

/// Keeps every walk over a value, and dropping it, within the stack.
const MAX_DEPTH: u32 = 100;
/// The bytes that a value would take if nothing in it were shared. This bounds every walk's time.
const MAX_WEIGHT: u64 = 2 << 30;
const MAX_OPCODES: u64 = 400_000_000;

const VALUE_WEIGHT: u64 = size_of::<Value>() as u64;
const NODE_WEIGHT: u64 = VALUE_WEIGHT + size_of::<Node>() as u64;

/// Reads one pickle, and leaves the stream after it. `fold` sees each call and each finished
/// instance, and may give a value to stand for it.
pub fn parse(
    stream: &mut (impl BufRead + Seek),
    mut fold: impl FnMut(&Value) -> Result<Option<Value>, String>,
) -> Result<Value, String> {
    let start = stream
        .stream_position()
        .map_err(|error| error.to_string())?;
    let mut opcodes = Opcodes {
        stream,
        payload: Vec::new(),
    };
    let mut machine = Machine {
        fetched: opcodes.fetched_slots()?,
        ..Machine::default()
    };
    opcodes
        .stream
        .seek(SeekFrom::Start(start))
        .map_err(|error| error.to_string())?;
    loop {
        let (opcode, number) = opcodes.next()?;
        let damaged = || format!("the pickle is damaged (at opcode {opcode:#04x})");
        if opcode == b'.' {
            return Ok(machine.pop().ok_or_else(damaged)?.value);
        }
        machine
            .step(opcode, number, &opcodes.payload)
            .ok_or_else(damaged)?;
        if let Some(top) = machine.stack.last_mut() {
            if top.depth > MAX_DEPTH {
                return Err(format!(
                    "the pickle passes the limit of {MAX_DEPTH} nested values"
                ));
            }
            if matches!(opcode, b'R' | b'b')
                && let Some(folded) = decoded_bytes(&top.value)
                    .map_or_else(|| fold(&top.value), |bytes| Ok(Some(bytes)))?
            {
                let folded = Held::leaf(folded);
                machine.weight = machine.weight - top.weight + folded.weight;
                *top = Held {
                    slot: top.slot,
                    ..folded
                };
            }
        }
        if machine.weight + machine.lasting_weight > MAX_WEIGHT {
            return Err(format!(
                "the pickle passes the limit of {} GiB of values",
                MAX_WEIGHT >> 30
            ));
        }
    }
}

/// Protocol 2 has no bytes, and spells them as a call that encodes Latin-1 text.
fn decoded_bytes(call: &Value) -> Option<Value> {
    let text = call
        .argument(0)
        .text()
        .filter(|_| call.class() == Some("encode"))?;
    let bytes = text.chars().map(|letter| u8::try_from(letter).ok());
    (call.argument(1).text() == Some("latin1"))
        .then(|| bytes.collect::<Option<_>>().map(Value::Bytes))?
}

struct Opcodes<'a, R> {
    stream: &'a mut R,
    /// The text or digits of the last opcode.
    payload: Vec<u8>,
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
        let read = self
            .stream
            .by_ref()
            .take(len)
            .read_to_end(&mut self.payload)?;
        (read as u64 == len)
            .then_some(len)
            .ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    /// The module and name of a global. Returns the length of the first line.
    fn two_lines(&mut self) -> io::Result<u64> {
        self.payload.clear();
        let first = self.stream.read_until(b'\n', &mut self.payload)?;
        self.stream.read_until(b'\n', &mut self.payload)?;
        Ok(first as u64)
    }

    fn next(&mut self) -> Result<(u8, u64), String> {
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
            b'.'
            | b'('
            | b')'
            | b']'
            | b'}'
            | b'0'
            | b'1'
            | b'N'
            | b'Q'
            | b'R'
            | b'a'
            | b'b'
            | b'e'
            | b's'
            | b't'
            | b'u'
            | 0x81
            | 0x85..=0x89
            | 0x8f..=0x91
            | 0x93
            | 0x94 => Ok(0),
            _ => {
                return Err(format!(
                    "the pickle is damaged or unsupported (at opcode {opcode:#04x})"
                ));
            }
        };
        Ok((opcode, number.map_err(failed)?))
    }

    /// A bit for each slot of the memo, set if the pickle ever fetches it.
    fn fetched_slots(&mut self) -> Result<Vec<u64>, String> {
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
        Err(format!(
            "the pickle passes the limit of {MAX_OPCODES} operations"
        ))
    }
}

/// A value on the stack or in the memo.
#[derive(Clone)]
struct Held {
    value: Value,
    depth: u32,
    weight: u64,
    /// Where to remember it once it is finished.
    slot: Option<u32>,
}

impl Held {
    fn leaf(value: Value) -> Self {
        let extra = match &value {
            Value::Text(text) => text.len() as u64,
            Value::Bytes(bytes) | Value::LongInt(bytes) => bytes.len() as u64,
            Value::Node(_) | Value::Tensor(_) => NODE_WEIGHT,
            _ => 0,
        };
        Self {
            value,
            depth: 0,
            weight: VALUE_WEIGHT + extra,
            slot: None,
        }
    }
}

enum Remembered {
    /// It may still be filled.
    OnStack(usize),
    Finished(Held),
}

#[derive(Default)]
struct Machine {
    stack: Vec<Held>,
    marks: Vec<usize>,
    fetched: Vec<u64>,
    memo: HashMap<u32, Remembered>,
    slots_used: u64,
    /// Of all that is on the stack.
    weight: u64,
    /// Of the memo's slots, the marks, and the copies that cycles need.
    lasting_weight: u64,
}

/// Values taken off the stack, with the depth and weight that they add to their container.
struct Taken(Vec<Value>, u32, u64);

impl Machine {
    fn push(&mut self, held: Held) {
        self.weight += held.weight;
        self.stack.push(held);
    }

    fn pop(&mut self) -> Option<Held> {
        let mut held = self.stack.pop()?;
        self.weight -= held.weight;
        if let Some(slot) = held.slot.take() {
            self.memo.insert(slot, Remembered::Finished(held.clone()));
        }
        Some(held)
    }

    /// The top `count` values, or with `None`, those above the last mark.
    fn take(&mut self, count: Option<usize>) -> Option<Taken> {
        let count = match count {
            Some(count) => count,
            None => self.stack.len().checked_sub(self.marks.pop()?)?,
        };
        let mut taken = Taken(vec![Value::None; count], 0, 0);
        for value in taken.0.iter_mut().rev() {
            let held = self.pop()?;
            (taken.1, taken.2) = (taken.1.max(held.depth + 1), taken.2 + held.weight);
            *value = held.value;
        }
        Some(taken)
    }

    fn make(
        &mut self,
        count: Option<usize>,
        node: impl FnOnce(Vec<Value>) -> Option<Node>,
    ) -> Option<()> {
        let Taken(values, depth, weight) = self.take(count)?;
        self.push(Held {
            value: node(values)?.into(),
            depth,
            weight: weight + NODE_WEIGHT,
            slot: None,
        });
        Some(())
    }

    fn make_sequence(&mut self, form: Form, count: Option<usize>) -> Option<()> {
        self.make(count, |items| {
            Some(Node {
                items,
                ..Node::new(form)
            })
        })
    }

    fn make_call(&mut self, form: Form) -> Option<()> {
        self.make(Some(2), |values| {
            let [callee, arguments] = values.try_into().ok()?;
            Some(Node {
                callee,
                arguments,
                ..Node::new(form)
            })
        })
    }

    /// Adds values to the container below them.
    fn fill(
        &mut self,
        count: Option<usize>,
        add: impl FnOnce(&mut Node, Vec<Value>),
    ) -> Option<()> {
        let Taken(values, depth, weight) = self.take(count)?;
        let top = self.stack.last_mut()?;
        let node = match &mut top.value {
            Value::Node(node) => node,
            // Attributes that a program hung on a tensor are of no interest.
            Value::Tensor(_) => return Some(()),
            _ => return None,
        };
        if Arc::strong_count(node) > 1 {
            // It was fetched before it was finished, so it contains itself. The early copy stays.
            let copy = Node::clone(node);
            node.is_cycle.store(true, Ordering::Relaxed);
            self.lasting_weight += (copy.items.len() + 2 * copy.pairs.len()) as u64 * VALUE_WEIGHT;
            *node = Arc::new(copy);
        }
        add(Arc::get_mut(node)?, values);
        (top.depth, top.weight) = (top.depth.max(depth), top.weight + weight);
        self.weight += weight;
        Some(())
    }

    fn remember(&mut self, slot: u64) -> Option<()> {
        self.slots_used += 1;
        let top = self.stack.len().checked_sub(1)?;
        if self
            .fetched
            .get((slot / 64) as usize)
            .is_some_and(|word| word >> (slot % 64) & 1 == 1)
        {
            self.stack[top].slot = Some(slot as u32);
            self.memo.insert(slot as u32, Remembered::OnStack(top));
            self.lasting_weight += NODE_WEIGHT;
        }
        Some(())
    }

    fn step(&mut self, opcode: u8, number: u64, payload: &[u8]) -> Option<()> {
        let append = |node: &mut Node, items: Vec<Value>| node.items.extend(items);
        let set = |node: &mut Node, values: Vec<Value>| {
            let mut values = values.into_iter();
            node.pairs.reserve(values.len() / 2);
            node.pairs
                .extend(std::iter::from_fn(|| values.next().zip(values.next())));
        };
        match opcode {
            0x80 | 0x95 /* PROTO, FRAME */ => {}
            b'(' /* MARK */ => {
                self.marks.push(self.stack.len());
                self.lasting_weight += 1;
            }
            b'0' /* POP */ => drop(self.pop()?),
            b'1' /* POP_MARK */ => drop(self.take(None)?),
            0x94 /* MEMOIZE */ => self.remember(self.slots_used)?,
            b'q' | b'r' /* BINPUT, LONG_BINPUT */ => self.remember(number)?,
            b'h' | b'j' /* BINGET, LONG_BINGET */ => {
                let held = match self.memo.get(&(number as u32))? {
                    Remembered::OnStack(at) => self.stack.get(*at)?,
                    Remembered::Finished(held) => held,
                };
                self.push(Held { slot: None, ..held.clone() });
            }
            b'a' /* APPEND */ => self.fill(Some(1), append)?,
            b'e' | 0x90 /* APPENDS, ADDITEMS */ => self.fill(None, append)?,
            b's' /* SETITEM */ => self.fill(Some(2), set)?,
            b'u' /* SETITEMS */ => self.fill(None, set)?,
            b'b' /* BUILD */ => self.fill(Some(1), |node, mut state| node.state = state.remove(0))?,
            b')' /* EMPTY_TUPLE */ => self.make_sequence(Form::Tuple, Some(0))?,
            0x85..=0x87 /* TUPLE1 to TUPLE3 */ => self.make_sequence(Form::Tuple, Some(usize::from(opcode - 0x84)))?,
            b't' /* TUPLE */ => self.make_sequence(Form::Tuple, None)?,
            b']' /* EMPTY_LIST */ => self.make_sequence(Form::List, Some(0))?,
            b'}' /* EMPTY_DICT */ => self.make_sequence(Form::Dict, Some(0))?,
            0x8f /* EMPTY_SET */ => self.make_sequence(Form::Set, Some(0))?,
            0x91 /* FROZENSET */ => self.make(None, |items| Value::call("builtins", "frozenset", [Value::list(items)]).node().cloned())?,
            0x93 /* STACK_GLOBAL */ => self.make_call(Form::Global)?,
            b'R' /* REDUCE */ => self.make_call(Form::Call)?,
            0x81 /* NEWOBJ */ => self.make_call(Form::Instance)?,
            b'Q' /* BINPERSID */ => self.make(Some(1), |mut id| Some(Node { arguments: id.pop()?, ..Node::new(Form::Persistent) }))?,
            _ => self.push(Held::leaf(literal(opcode, number, payload)?)),
        }
        Some(())
    }
}

fn literal(opcode: u8, number: u64, payload: &[u8]) -> Option<Value> {
    Some(match opcode {
        b'N' /* NONE */ => Value::None,
        0x88 | 0x89 /* NEWTRUE, NEWFALSE */ => Value::Bool(opcode == 0x88),
        b'K' | b'M' /* BININT1, BININT2 */ => number.into(),
        b'J' /* BININT */ => Value::Int((number as i32).into()),
        0x8a | 0x8b /* LONG1, LONG4 */ if payload.len() > 8 => Value::LongInt(payload.into()),
        0x8a | 0x8b => {
            let sign = payload.last().map_or(0, |&last| -i64::from(last >> 7));
            Value::Int(payload.iter().rev().fold(sign, |number, &byte| number << 8 | i64::from(byte)))
        }
        b'G' /* BINFLOAT */ => Value::Float(f64::from_bits(number.swap_bytes())),
        0x8c | b'X' | 0x8d | b'U' | b'T' /* the kinds of text */ => Value::Text(String::from_utf8_lossy(payload).into()),
        b'C' | b'B' | 0x8e | 0x96 /* the kinds of bytes */ => Value::Bytes(payload.into()),
        b'c' /* GLOBAL */ => {
            let (module, name) = payload.split_at_checked(number as usize)?;
            let [module, name] = [module, name].map(|line| str::from_utf8(line).ok()?.strip_suffix('\n').filter(|line| line.len() < 1024));
            Value::global(module?, name?)
        }
        _ => return None,
    })
}
