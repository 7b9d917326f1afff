//! Reading a pickle from a stream.
//!
//! Python remembers every object of a pickle, in case a later one refers to it. A first pass finds
//! the few that are referred to, so that the rest can be freed as soon as the caller has folded
//! them into something smaller.

use std::collections::HashMap;
use std::io::{self, BufRead, Seek, SeekFrom};
use std::sync::Arc;

use super::opcodes::{Opcodes, literal, past_limit};
use super::{Form, Node, Value};

/// Keeps every walk over a value, and dropping it, within the stack.
const MAX_DEPTH: u32 = 100;
/// The bytes that a value would take if nothing in it were shared. This bounds every walk's time.
const MAX_WEIGHT: u64 = 2 << 30;
const SHOWN_KEY_BYTES: usize = 200;

const VALUE_WEIGHT: u64 = size_of::<Value>() as u64;
const NODE_WEIGHT: u64 = VALUE_WEIGHT + size_of::<Node>() as u64;

/// Reads one pickle, and leaves the stream after it. `fold` sees each call and each finished
/// instance, and may give a value to stand for it.
pub fn parse(
    stream: &mut (impl BufRead + Seek),
    mut fold: impl FnMut(&Value) -> Result<Option<Value>, String>,
) -> Result<Value, String> {
    let failed = |error: io::Error| error.to_string();
    let start = stream.stream_position().map_err(failed)?;
    let mut opcodes = Opcodes {
        stream,
        payload: Vec::new(),
    };
    let mut machine = Machine {
        fetched: opcodes.fetched_slots()?,
        ..Machine::default()
    };
    let rewound = opcodes.stream.seek(SeekFrom::Start(start));
    rewound.map_err(failed)?;
    loop {
        let (opcode, number) = opcodes.next()?;
        let damaged = || format!("the pickle is damaged (at opcode {opcode:#04x})");
        if opcode == b'.' {
            return Ok(machine.pop().ok_or_else(damaged)?.value);
        }
        let stepped = machine.step(opcode, number, &opcodes.payload);
        stepped.ok_or_else(damaged)?;
        if let Some(Value::Bytes(key)) = &machine.undecoded_key {
            let key = key[..key.len().min(SHOWN_KEY_BYTES)].escape_ascii();
            return Err(format!("the name or key \"{key}\" is not valid UTF-8"));
        }
        if let Some(top) = machine.stack.last_mut() {
            if top.depth > MAX_DEPTH {
                return Err(past_limit(MAX_DEPTH.into(), "nested values"));
            }
            if matches!(opcode, b'R' | b'b' /* REDUCE, BUILD */)
                && let Some(folded) = decoded_bytes(&top.value)
                    .map_or_else(|| fold(&top.value), |bytes| Ok(Some(bytes)))?
            {
                let mut folded = Held::leaf(folded);
                folded.slot = top.slot;
                machine.weight = machine.weight - top.weight + folded.weight;
                *top = folded;
            }
        }
        if machine.weight + machine.lasting_weight > MAX_WEIGHT {
            return Err(past_limit(MAX_WEIGHT >> 30, "GiB of values"));
        }
    }
}

/// Protocol 2 has no bytes, and spells them as a call that encodes Latin-1 text.
fn decoded_bytes(call: &Value) -> Option<Value> {
    if call.class() != Some("encode") || call.argument(1).text() != Some("latin1") {
        return None;
    }
    let bytes = call.argument(0).text()?.chars().map(u8::try_from);
    Some(Value::Bytes(bytes.collect::<Result<_, _>>().ok()?))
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
    /// The bytes of a key that is not UTF-8. Keys become names, so it is refused.
    undecoded_key: Option<Value>,
}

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

    /// The top `count` values, or with `None`, those above the last mark, in order.
    /// Also gives the depth and the weight that they add to their container.
    fn take(&mut self, count: Option<usize>) -> Option<(Vec<Value>, u32, u64)> {
        let count = count.or_else(|| self.stack.len().checked_sub(self.marks.pop()?))?;
        let mut values = vec![Value::None; count];
        let mut depth = 0;
        let weight = self.weight;
        for value in values.iter_mut().rev() {
            let held = self.pop()?;
            depth = depth.max(held.depth + 1);
            *value = held.value;
        }
        Some((values, depth, weight - self.weight))
    }

    fn make(&mut self, count: Option<usize>, node: impl FnOnce(Vec<Value>) -> Value) -> Option<()> {
        let (values, depth, weight) = self.take(count)?;
        let mut held = Held::leaf(node(values));
        held.depth = depth;
        held.weight = weight + NODE_WEIGHT;
        self.push(held);
        Some(())
    }

    fn make_container(&mut self, form: Form, count: Option<usize>) -> Option<()> {
        self.make(count, |items| Node::container(form, items).into())
    }

    fn make_call(&mut self, form: Form) -> Option<()> {
        let mut listed = Vec::new();
        self.make(Some(2), |values| {
            let [callee, mut arguments] = values.try_into().expect("two were taken");
            // Python 2 gives an OrderedDict its pairs as an argument, where Python 3 sets them afterwards.
            if callee.name() == Some("OrderedDict") && arguments.at(0).is_sequence() {
                let pair = |pair: &Value| (pair.at(0).clone(), pair.at(1).clone());
                listed.extend(arguments.at(0).items().iter().map(pair));
                arguments = Value::tuple([]);
            }
            let mut node = Node::new(form, callee, arguments);
            node.pairs.clone_from(&listed);
            node.into()
        })?;
        self.undecoded_key = undecoded_key(&listed);
        Some(())
    }

    fn push_text(&mut self, bytes: &[u8], is_python_2: bool) -> Option<()> {
        if let Ok(text) = str::from_utf8(bytes) {
            self.push(Held::leaf(text.into()));
            return Some(());
        }
        self.push(Held::leaf(is_python_2.into()));
        self.push(Held::leaf(Value::Bytes(bytes.into())));
        self.make_container(Form::Undecoded, Some(2))
    }

    /// Adds values to the container below them.
    fn fill(&mut self, count: Option<usize>, add: fn(&mut Node, Vec<Value>)) -> Option<()> {
        let (values, depth, weight) = self.take(count)?;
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
            node.cycle.get_or_init(|| ());
            self.lasting_weight += (copy.items.len() + 2 * copy.pairs.len()) as u64 * VALUE_WEIGHT;
            *node = Arc::new(copy);
        }
        let known = node.pairs.len();
        add(Arc::get_mut(node)?, values);
        self.undecoded_key = undecoded_key(&node.pairs[known..]);
        top.depth = top.depth.max(depth);
        top.weight += weight;
        self.weight += weight;
        Some(())
    }

    fn remember(&mut self, slot: u64) -> Option<()> {
        self.slots_used += 1;
        let top = self.stack.len().checked_sub(1)?;
        let word = self.fetched.get((slot / 64) as usize);
        if word.is_some_and(|word| word >> (slot % 64) & 1 == 1) {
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
            while let (Some(key), Some(value)) = (values.next(), values.next()) {
                node.pairs.push((key, value));
            }
        };
        let frozenset = |items| Value::call("builtins", "frozenset", [Value::list(items)]);
        match opcode {
            0x80 | 0x95 /* PROTO, FRAME */ => {}
            b'(' /* MARK */ => {
                self.marks.push(self.stack.len());
                self.lasting_weight += 1;
            }
            b'0' /* POP */ => { self.pop()?; }
            b'1' /* POP_MARK */ => { self.take(None)?; }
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
            b')' /* EMPTY_TUPLE */ => self.make_container(Form::Tuple, Some(0))?,
            0x85..=0x87 /* TUPLE1 to TUPLE3 */ => self.make(Some(usize::from(opcode - 0x85) + 1), Value::tuple)?,
            b't' /* TUPLE */ => self.make_container(Form::Tuple, None)?,
            b']' /* EMPTY_LIST */ => self.make_container(Form::List, Some(0))?,
            b'}' /* EMPTY_DICT */ => self.make_container(Form::Dict, Some(0))?,
            0x8f /* EMPTY_SET */ => self.make_container(Form::Set, Some(0))?,
            0x91 /* FROZENSET */ => self.make(None, frozenset)?,
            0x93 /* STACK_GLOBAL */ => self.make_call(Form::Global)?,
            b'R' /* REDUCE */ => self.make_call(Form::Call)?,
            0x81 /* NEWOBJ */ => self.make_call(Form::Instance)?,
            b'Q' /* BINPERSID */ => self.make(Some(1), |mut id| Value::persistent(id.remove(0)))?,
            0x8c | b'X' | 0x8d /* the kinds of str */ => self.push_text(payload, false)?,
            b'U' | b'T' /* SHORT_BINSTRING, BINSTRING */ => self.push_text(payload, true)?,
            _ => self.push(Held::leaf(literal(opcode, number, payload)?)),
        }
        Some(())
    }
}

/// The bytes of the first key that is text, but not UTF-8.
fn undecoded_key(pairs: &[(Value, Value)]) -> Option<Value> {
    let mut keys = pairs.iter().map(|(key, _)| key);
    let undecoded = keys.find(|key| key.form() == Some(Form::Undecoded));
    undecoded.map(|key| key.at(1).clone())
}
