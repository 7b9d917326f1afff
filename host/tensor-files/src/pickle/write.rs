//! Writing values with protocol 2, in the opcodes that `torch.load(weights_only=True)` accepts.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::Arc;

use super::{Array, Form, Node, Value};

pub(crate) struct Pickler<W, F> {
    out: W,
    /// Gives the call that rebuilds a tensor.
    rebuild: F,
    /// The slot of each text and global so far, by its opcode and bytes.
    memo: HashMap<Vec<u8>, u32>,
}

fn unwritable(what: &str) -> io::Error {
    io::Error::other(format!("it holds {what}, which cannot be written again"))
}

impl<W: Write, F: FnMut(&Arc<Array>) -> io::Result<Value>> Pickler<W, F> {
    pub fn new(mut out: W, rebuild: F) -> io::Result<Self> {
        out.write_all(b"\x80\x02")?;
        Ok(Self {
            out,
            rebuild,
            memo: HashMap::new(),
        })
    }

    /// Ends the pickle, whose value is the last one pushed.
    pub fn finish(mut self) -> io::Result<W> {
        self.out.write_all(b".").map(|()| self.out)
    }

    /// Moves the last two values, a key and its value, into the dict that was pushed before them.
    pub fn set_item(&mut self) -> io::Result<()> {
        self.out.write_all(b"s")
    }

    /// Makes the last value the state of the instance that was pushed before it.
    pub fn set_state(&mut self) -> io::Result<()> {
        self.out.write_all(b"b")
    }

    pub fn push(&mut self, value: &Value) -> io::Result<()> {
        match value {
            Value::None => self.out.write_all(b"N"),
            Value::Bool(flag) => self.out.write_all(if *flag { b"\x88" } else { b"\x89" }),
            Value::Int(number) => match (u8::try_from(*number), i32::try_from(*number)) {
                (Ok(byte), _) => self.out.write_all(&[b'K', byte]),
                (_, Ok(word)) => self.opcode(b"J", &word.to_le_bytes()),
                _ => self.opcode(b"\x8a\x08", &number.to_le_bytes()),
            },
            Value::LongInt(digits) => {
                let len = u8::try_from(digits.len()).map_err(|_| unwritable("a huge integer"))?;
                self.opcode(&[0x8a, len], digits)
            }
            Value::Float(number) => self.opcode(b"G", &number.to_be_bytes()),
            Value::Text(text) => self.text(b'X', text.as_bytes()),
            Value::Bytes(bytes) => {
                let text: String = bytes.iter().map(|&byte| char::from(byte)).collect();
                let arguments = [text.as_str().into(), "latin1".into()];
                self.push(&Value::call("_codecs", "encode", arguments))
            }
            Value::Tensor(array) => {
                let call = (self.rebuild)(array)?;
                self.node(call.node().expect("a call"), true)
            }
            Value::Node(node) => self.node(node, false),
            Value::Token(..) => Err(unwritable("a part of a checkpoint's metadata")),
        }
    }

    fn opcode(&mut self, opcode: &[u8], operand: &[u8]) -> io::Result<()> {
        self.out.write_all(opcode)?;
        self.out.write_all(operand)
    }

    fn text(&mut self, opcode: u8, bytes: &[u8]) -> io::Result<()> {
        self.shared([&[opcode], &(bytes.len() as u32).to_le_bytes()[..], bytes].concat())
    }

    /// Writes these bytes the first time, and a reference to their value after that.
    fn shared(&mut self, encoded: Vec<u8>) -> io::Result<()> {
        let (opcodes, slot) = match self.memo.get(&encoded) {
            Some(&slot) => (b"hj", slot),
            None => {
                self.out.write_all(&encoded)?;
                let slot = self.memo.len() as u32;
                self.memo.insert(encoded, slot);
                (b"qr", slot)
            }
        };
        match u8::try_from(slot) {
            Ok(slot) => self.out.write_all(&[opcodes[0], slot]),
            Err(_) => self.opcode(&opcodes[1..], &slot.to_le_bytes()),
        }
    }

    fn marked<'a>(
        &mut self,
        values: impl IntoIterator<Item = &'a Value>,
        closing: &[u8],
    ) -> io::Result<()> {
        self.out.write_all(b"(")?;
        values.into_iter().try_for_each(|value| self.push(value))?;
        self.out.write_all(closing)
    }

    /// Only a call that `rebuild` made may refer to a storage, as its first argument.
    fn node(&mut self, node: &Node, rebuilds_tensor: bool) -> io::Result<()> {
        if node.cycle.get().is_some() {
            return Err(unwritable("an object that contains itself"));
        }
        match node.form {
            Form::Tuple if node.items.is_empty() => return self.out.write_all(b")"),
            Form::Tuple => return self.marked(&node.items, b"t"),
            Form::Set => {
                let items = Value::list(node.items.clone());
                return self.push(&Value::call("__builtin__", "set", [items]));
            }
            Form::Undecoded => {
                let [is_python_2, Value::Bytes(bytes)] = &node.items[..] else {
                    return Err(unwritable("damaged text"));
                };
                return self.text(if is_python_2.is_true() { b'T' } else { b'X' }, bytes);
            }
            Form::List => self.out.write_all(b"]")?,
            Form::Dict => self.out.write_all(b"}")?,
            Form::Global => {
                // A line break would end the name early, and the rest would be taken for opcodes.
                let [module, name] = [&node.callee, &node.arguments]
                    .map(|line| line.text().filter(|line| !line.contains('\n')));
                let (Some(module), Some(name)) = (module, name) else {
                    return Err(unwritable("a class with an unsound name"));
                };
                self.shared(format!("c{module}\n{name}\n").into_bytes())?;
            }
            Form::Call if rebuilds_tensor => {
                let (storage, rest) = node.arguments.items().split_first().expect("a storage");
                self.push(&node.callee)?;
                self.out.write_all(b"(")?;
                self.marked(storage.arguments(), b"tQ")?;
                rest.iter().try_for_each(|value| self.push(value))?;
                self.out.write_all(b"tR")?;
            }
            Form::Call | Form::Instance => {
                self.push(&node.callee)?;
                self.push(&node.arguments)?;
                let is_call = node.form == Form::Call;
                self.out.write_all(if is_call { b"R" } else { b"\x81" })?;
            }
            Form::Persistent => return Err(unwritable("a storage that is not a plain tensor's")),
        }
        if !node.items.is_empty() {
            self.marked(&node.items, b"e")?;
        }
        if !node.pairs.is_empty() {
            let flat = node.pairs.iter().flat_map(|(key, value)| [key, value]);
            self.marked(flat, b"u")?;
        }
        if !node.state.is_none() {
            self.push(&node.state)?;
            self.set_state()?;
        }
        Ok(())
    }
}
