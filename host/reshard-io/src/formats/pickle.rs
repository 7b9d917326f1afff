//! Python pickles, read as inert data.
//!
//! A call is recorded as its callee, arguments and state; nothing is looked up or run. Values live
//! in flat arenas, so neither parsing nor dropping recurses, however deep the nesting.

/// Bounds memory at about 2 GB, for checkpoints of about three million chunks.
const MAX_OBJECTS: usize = 24_000_000;
const MAX_OPCODES: usize = 200_000_000;
/// Attributes are searched one by one, and no class of interest has many.
const MAX_FIELDS: usize = 64;

/// A kind and an index in one word, since a large checkpoint has millions of values.
#[derive(Clone, Copy, Default)]
struct Value(u32);

#[derive(Clone, Copy)]
enum Kind {
    /// The index is the number itself. Kind 0 is `None`, or a value that no reader needs.
    SmallNumber = 1,
    Number,
    Text,
    Tuple,
    Object,
}

const INDEX_BITS: u32 = 29;
// An operation adds at most two entries to the tuples.
const _: () = assert!(2 * MAX_OPCODES < 1 << INDEX_BITS);

impl Value {
    const NOTHING: Self = Self(0);

    fn new(kind: Kind, index: usize) -> Self {
        Self((kind as u32) << INDEX_BITS | index as u32)
    }

    fn index(self, kind: Kind) -> Option<usize> {
        (self.0 >> INDEX_BITS == kind as u32).then_some(self.0 as usize % (1 << INDEX_BITS))
    }
}

/// A list, dict, global or call. A global keeps its module in `callee` and its name in `arguments`.
#[derive(Default)]
struct Object {
    callee: Value,
    arguments: Value,
    state: Value,
    /// Its place in the items, where a dict's keys and values alternate.
    first: u32,
    len: u32,
    capacity: u32,
}

#[derive(Default)]
pub(super) struct Pickle<'a> {
    bytes: &'a [u8],
    numbers: Vec<u64>,
    /// Where each text starts in the bytes, and its length.
    texts: Vec<[u32; 2]>,
    /// Each tuple's length, and then its values.
    tuples: Vec<Value>,
    objects: Vec<Object>,
    items: Vec<Value>,
    root: Value,
}

struct Parser<'a> {
    pickle: Pickle<'a>,
    at: usize,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
}

impl<'a> Pickle<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, String> {
        let pickle = Self {
            bytes,
            ..Self::default()
        };
        let mut parser = Parser {
            pickle,
            at: 0,
            stack: Vec::new(),
            marks: Vec::new(),
            memo: Vec::new(),
        };
        for _ in 0..MAX_OPCODES {
            let at = parser.at;
            let opcode = *bytes.get(at).ok_or("the pickle is truncated")?;
            parser.at += 1;
            if opcode == b'.' {
                parser.pickle.root = parser.stack.pop().ok_or("the pickle is empty")?;
                return Ok(parser.pickle);
            }
            parser.step(opcode).ok_or_else(|| format!("the pickle is damaged, truncated or unsupported at byte {at} (opcode {opcode:#04x})"))?;
            if parser.pickle.objects.len() > MAX_OBJECTS {
                break;
            }
        }
        Err(format!(
            "the pickle passes the limit of {MAX_OBJECTS} objects or {MAX_OPCODES} operations"
        ))
    }

    pub fn root(&self) -> Item<'_> {
        Item {
            pickle: self,
            value: self.root,
        }
    }
}

impl Parser<'_> {
    fn take(&mut self, len: usize) -> Option<&[u8]> {
        let taken = self.pickle.bytes.get(self.at..self.at.checked_add(len)?)?;
        self.at += len;
        Some(taken)
    }

    fn unsigned(&mut self, width: usize) -> Option<usize> {
        self.take(width)?
            .iter()
            .rev()
            .fold(0u64, |number, &byte| number << 8 | u64::from(byte))
            .try_into()
            .ok()
    }

    fn signed(&mut self, width: usize) -> Option<Value> {
        let digits = self.take(width)?;
        let sign = digits.last().map_or(0, |&last| -i64::from(last >> 7));
        let number = digits
            .iter()
            .rev()
            .fold(sign, |number, &byte| number << 8 | i64::from(byte));
        Some(match u64::try_from(number) {
            Ok(small) if width <= 8 && small < 1 << INDEX_BITS => {
                Value::new(Kind::SmallNumber, small as usize)
            }
            Ok(large) if width <= 8 => {
                self.pickle.numbers.push(large);
                Value::new(Kind::Number, self.pickle.numbers.len() - 1)
            }
            _ => Value::NOTHING,
        })
    }

    fn text(&mut self, len: usize) -> Option<Value> {
        let start = self.at.try_into().ok()?;
        self.take(len)?;
        self.pickle.texts.push([start, len.try_into().ok()?]);
        Some(Value::new(Kind::Text, self.pickle.texts.len() - 1))
    }

    fn counted_text(&mut self, width: usize) -> Option<Value> {
        let len = self.unsigned(width)?;
        self.text(len)
    }

    fn line(&mut self) -> Option<Value> {
        let line = self.text(
            self.pickle.bytes[self.at..]
                .iter()
                .position(|&byte| byte == b'\n')?,
        );
        self.at += 1;
        line
    }

    /// Where the top `count` values start, or with `None`, those above the last mark.
    fn top(&mut self, count: Option<usize>) -> Option<usize> {
        match count {
            Some(count) => self.stack.len().checked_sub(count),
            None => self.marks.pop().filter(|&mark| mark <= self.stack.len()),
        }
    }

    fn tuple(&mut self, count: Option<usize>) -> Option<Value> {
        let from = self.top(count)?;
        let start = self.pickle.tuples.len();
        self.pickle
            .tuples
            .push(Value((self.stack.len() - from) as u32));
        self.pickle.tuples.extend(self.stack.drain(from..));
        Some(Value::new(Kind::Tuple, start))
    }

    fn object(&mut self, callee: Value, arguments: Value) -> Value {
        self.pickle.objects.push(Object {
            callee,
            arguments,
            ..Object::default()
        });
        Value::new(Kind::Object, self.pickle.objects.len() - 1)
    }

    fn extend(&mut self, count: Option<usize>) -> Option<()> {
        let from = self.top(count)?;
        let Pickle { objects, items, .. } = &mut self.pickle;
        let container = &mut objects[self.stack[from.checked_sub(1)?].index(Kind::Object)?];
        let (mut first, len, added) = (
            container.first as usize,
            container.len as usize,
            self.stack.len() - from,
        );
        // Most containers are filled once, and so take no spare room.
        if len + added > container.capacity as usize {
            let moved = items.len();
            items.extend_from_within(first..first + len);
            items.resize(moved + 2 * len + added, Value::NOTHING);
            (first, container.first, container.capacity) =
                (moved, moved as u32, (2 * len + added) as u32);
        }
        items[first + len..][..added].copy_from_slice(&self.stack[from..]);
        container.len += added as u32;
        self.stack.truncate(from);
        Some(())
    }

    fn remember(&mut self, slot: usize) -> Option<()> {
        if slot == self.memo.len() {
            self.memo.push(Value::NOTHING);
        }
        *self.memo.get_mut(slot)? = *self.stack.last()?;
        Some(())
    }

    fn step(&mut self, opcode: u8) -> Option<()> {
        match opcode {
            0x80 /* PROTO */ => self.take(1).map(drop),
            0x95 /* FRAME */ => self.take(8).map(drop),
            b'(' /* MARK */ => {
                self.marks.push(self.stack.len());
                Some(())
            }
            0x94 /* MEMOIZE */ => self.remember(self.memo.len()),
            b'q' /* BINPUT */ => self.unsigned(1).and_then(|slot| self.remember(slot)),
            b'r' /* LONG_BINPUT */ => self.unsigned(4).and_then(|slot| self.remember(slot)),
            b'a' /* APPEND */ => self.extend(Some(1)),
            b's' /* SETITEM */ => self.extend(Some(2)),
            b'e' | b'u' | 0x90 /* APPENDS, SETITEMS, ADDITEMS */ => self.extend(None),
            b'b' /* BUILD */ => {
                let state = self.stack.pop()?;
                self.pickle.objects[self.stack.last()?.index(Kind::Object)?].state = state;
                Some(())
            }
            _ => self.produce(opcode).map(|value| self.stack.push(value)),
        }
    }

    fn produce(&mut self, opcode: u8) -> Option<Value> {
        match opcode {
            b'N' /* NONE */ => Some(Value::NOTHING),
            0x88 | 0x89 /* NEWTRUE, NEWFALSE */ => Some(Value::new(Kind::SmallNumber, (opcode == 0x88).into())),
            b'K' /* BININT1 */ => Some(Value::new(Kind::SmallNumber, self.unsigned(1)?)),
            b'M' /* BININT2 */ => Some(Value::new(Kind::SmallNumber, self.unsigned(2)?)),
            b'J' /* BININT */ => self.signed(4),
            0x8a /* LONG1 */ => self.unsigned(1).and_then(|width| self.signed(width)),
            b'G' /* BINFLOAT */ => self.take(8).map(|_| Value::NOTHING),
            0x8c | b'C' /* SHORT_BINUNICODE, SHORT_BINBYTES */ => self.counted_text(1),
            b'X' | b'B' /* BINUNICODE, BINBYTES */ => self.counted_text(4),
            0x8d | 0x8e | 0x96 /* BINUNICODE8, BINBYTES8, BYTEARRAY8 */ => self.counted_text(8),
            b'h' /* BINGET */ => self.unsigned(1).and_then(|slot| self.memo.get(slot).copied()),
            b'j' /* LONG_BINGET */ => self.unsigned(4).and_then(|slot| self.memo.get(slot).copied()),
            b')' /* EMPTY_TUPLE */ => self.tuple(Some(0)),
            0x85..=0x87 /* TUPLE1 to TUPLE3 */ => self.tuple(Some(usize::from(opcode - 0x84))),
            b't' | 0x91 /* TUPLE, FROZENSET */ => self.tuple(None),
            b']' | b'}' | 0x8f /* EMPTY_LIST, _DICT, _SET */ => Some(self.object(Value::NOTHING, Value::NOTHING)),
            b'c' /* GLOBAL */ => {
                let (module, name) = (self.line()?, self.line()?);
                Some(self.object(module, name))
            }
            0x93 | b'R' | 0x81 /* STACK_GLOBAL, REDUCE, NEWOBJ */ => {
                let (arguments, callee) = (self.stack.pop()?, self.stack.pop()?);
                Some(self.object(callee, arguments))
            }
            b'Q' /* BINPERSID */ => self.stack.pop().map(|id| self.object(Value::NOTHING, id)),
            _ => None,
        }
    }
}

/// A view of one value. Asking for what it does not have gives `None`, or nothing.
#[derive(Clone, Copy)]
pub(super) struct Item<'a> {
    pickle: &'a Pickle<'a>,
    value: Value,
}

impl<'a> Item<'a> {
    fn with(self, value: Value) -> Self {
        Self { value, ..self }
    }

    fn object(self) -> Option<&'a Object> {
        self.pickle.objects.get(self.value.index(Kind::Object)?)
    }

    fn part(self, of: fn(&Object) -> Value) -> Self {
        self.with(self.object().map(of).unwrap_or_default())
    }

    fn values(self) -> &'a [Value] {
        let Pickle { tuples, items, .. } = self.pickle;
        match self.value.index(Kind::Tuple) {
            Some(start) => &tuples[start + 1..][..tuples[start].0 as usize],
            None => self.object().map_or(&[], |object| {
                &items[object.first as usize..][..object.len as usize]
            }),
        }
    }

    pub fn number(self) -> Option<u64> {
        let large = || Some(self.pickle.numbers[self.value.index(Kind::Number)?]);
        self.value
            .index(Kind::SmallNumber)
            .map(|small| small as u64)
            .or_else(large)
    }

    pub fn text(self) -> Option<&'a str> {
        let [start, len] = self.pickle.texts[self.value.index(Kind::Text)?];
        str::from_utf8(&self.pickle.bytes[start as usize..][..len as usize]).ok()
    }

    pub fn callee(self) -> Self {
        self.part(|object| object.callee)
    }

    pub fn arguments(self) -> Self {
        self.part(|object| object.arguments)
    }

    pub fn state(self) -> Self {
        self.part(|object| object.state)
    }

    /// A global's name, without its module.
    pub fn name(self) -> Option<&'a str> {
        self.callee().text().and(self.arguments().text())
    }

    /// The items of a tuple or list.
    pub fn items(self) -> impl ExactSizeIterator<Item = Self> {
        self.values().iter().map(move |&value| self.with(value))
    }

    pub fn get(self, index: usize) -> Self {
        self.with(self.values().get(index).copied().unwrap_or_default())
    }

    /// The entries of a dict.
    pub fn pairs(self) -> impl Iterator<Item = (Self, Self)> {
        self.values()
            .chunks_exact(2)
            .map(move |pair| (self.with(pair[0]), self.with(pair[1])))
    }

    /// An attribute of an instance.
    pub fn field(self, name: &str) -> Self {
        let found = self
            .state()
            .pairs()
            .take(MAX_FIELDS)
            .find(|(key, _)| key.text() == Some(name));
        found.map_or(self.with(Value::NOTHING), |(_, value)| value)
    }

    /// A tuple or `torch.Size` of at most `limit` numbers.
    pub fn numbers(self, limit: usize) -> Option<Vec<u64>> {
        let tuple = if self.callee().name() == Some("Size") {
            self.arguments().get(0)
        } else {
            self
        };
        let is_list = tuple.value.index(Kind::Tuple).is_some() || tuple.object().is_some();
        (is_list && tuple.values().len() <= limit)
            .then(|| tuple.items().map(Self::number).collect())?
    }
}
