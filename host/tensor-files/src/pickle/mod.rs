//! Python pickles, as inert data.
//!
//! A call is recorded as its callee, arguments and state. Nothing is ever looked up or run, and a
//! value of an unknown class is written back as it was read.

mod array;
mod compare;
mod opcodes;
mod parse;
mod write;

use std::fmt;
use std::sync::{Arc, OnceLock};

use shardwright_reshard_math::MAX_DIMS;

use crate::view::View;
pub use array::{Array, Sharing};
pub(crate) use parse::parse;
pub(crate) use write::Pickler;

/// A Python value. An accessor that does not suit it gives `None`, or nothing, so they can be chained.
#[derive(Clone, Debug, Default)]
pub enum Value {
    /// `None`.
    #[default]
    None,
    /// A `bool`.
    Bool(bool),
    /// An `int` that fits in 64 bits.
    Int(i64),
    /// Wider than 64 bits, as little-endian digits.
    LongInt(Arc<[u8]>),
    /// A `float`.
    Float(f64),
    /// A `str`.
    Text(Arc<str>),
    /// A `bytes`.
    Bytes(Arc<[u8]>),
    /// A container, a class or an object.
    Node(Arc<Node>),
    /// A PyTorch tensor.
    Tensor(Arc<Array>),
    /// What a reader kept of an object that it has taken into its own tables.
    Token(u32, u64, u64),
}

/// What a [`Node`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A `tuple`.
    Tuple,
    /// A `list`.
    List,
    /// A `dict`.
    Dict,
    /// A `set` or `frozenset`.
    Set,
    /// A class or function. `callee` is its module, and `arguments` its name.
    Global,
    /// The result of calling something.
    Call,
    /// An instance made without calling its constructor.
    Instance,
    /// A reference to something outside the pickle, such as a tensor's storage.
    Persistent,
    /// Text that is not valid UTF-8, such as array data from Python 2. It is written back as it came:
    /// its items are whether it is Python 2's kind of string, and its bytes.
    Undecoded,
}

/// A value that holds others.
#[derive(Clone, Debug)]
pub struct Node {
    form: Form,
    callee: Value,
    arguments: Value,
    state: Value,
    items: Vec<Value>,
    pairs: Vec<(Value, Value)>,
    /// Set if this stands for an object inside that object itself, and so is only its beginning.
    cycle: OnceLock<()>,
}

impl Node {
    fn new(form: Form, callee: Value, arguments: Value) -> Self {
        Self {
            form,
            callee,
            arguments,
            state: Value::None,
            items: Vec::new(),
            pairs: Vec::new(),
            cycle: OnceLock::new(),
        }
    }

    fn container(form: Form, items: Vec<Value>) -> Self {
        let node = Self::new(form, Value::None, Value::None);
        Self { items, ..node }
    }
}

macro_rules! values_from {
    ($($from:ty => |$given:ident| $value:expr,)*) => {$(
        impl From<$from> for Value {
            fn from($given: $from) -> Self {
                $value
            }
        }
    )*};
}

values_from! {
    bool => |flag| Self::Bool(flag),
    u32 => |number| Self::Int(number.into()),
    u64 => |number| Self::Int(number.try_into().unwrap_or(i64::MAX)),
    f64 => |number| Self::Float(number),
    &str => |text| Self::Text(text.into()),
    Node => |node| Self::Node(Arc::new(node)),
    Array => |array| Self::Tensor(Arc::new(array)),
    View => |view| Array::of(view, false).into(),
}

static NONE: Value = Value::None;

/// Making values.
impl Value {
    /// A tuple.
    pub fn tuple(items: impl IntoIterator<Item = Self>) -> Self {
        Node::container(Form::Tuple, Vec::from_iter(items)).into()
    }

    /// A list.
    pub fn list(items: impl IntoIterator<Item = Self>) -> Self {
        Node::container(Form::List, Vec::from_iter(items)).into()
    }

    /// A dict.
    pub fn dict<K: Into<Self>>(pairs: impl IntoIterator<Item = (K, Self)>) -> Self {
        let pairs = pairs.into_iter().map(|(key, value)| (key.into(), value));
        let mut dict = Node::container(Form::Dict, Vec::new());
        dict.pairs = pairs.collect();
        dict.into()
    }

    /// A dict with nothing in it.
    pub fn empty_dict() -> Self {
        Node::container(Form::Dict, Vec::new()).into()
    }

    /// A reference to a class or function.
    pub fn global(module: &str, name: &str) -> Self {
        Node::new(Form::Global, module.into(), name.into()).into()
    }

    pub(crate) fn call(module: &str, name: &str, given: impl IntoIterator<Item = Self>) -> Self {
        Node::new(Form::Call, Self::global(module, name), Self::tuple(given)).into()
    }

    /// An instance of a class, with `state` for its attributes.
    pub fn instance(module: &str, class: &str, state: Self) -> Self {
        let node = Node::new(Form::Instance, Self::global(module, class), Self::tuple([]));
        Node { state, ..node }.into()
    }

    pub(crate) fn persistent(id: Self) -> Self {
        Node::new(Form::Persistent, Self::None, id).into()
    }

    pub(crate) fn of_counts(counts: &[u64]) -> Self {
        Self::tuple(counts.iter().map(|&count| count.into()))
    }

    /// Sets an entry of a dict. Any other value is left as it is.
    pub fn set(&mut self, key: &str, value: impl Into<Self>) {
        if let Self::Node(node) = self {
            let pairs = &mut Arc::make_mut(node).pairs;
            match pairs.iter_mut().find(|pair| pair.0.text() == Some(key)) {
                Some(pair) => pair.1 = value.into(),
                None => pairs.push((key.into(), value.into())),
            }
        }
    }

    /// Takes a key out of a dict.
    pub fn remove(&mut self, key: &str) {
        if let Self::Node(node) = self {
            let pairs = &mut Arc::make_mut(node).pairs;
            pairs.retain(|pair| pair.0.text() != Some(key));
        }
    }
}

/// Looking into values. Asking for what one does not have gives `None`, or nothing.
impl Value {
    pub(crate) fn node(&self) -> Option<&Node> {
        match self {
            Self::Node(node) => Some(node),
            _ => None,
        }
    }

    /// What it is, if it holds other values.
    pub fn form(&self) -> Option<Form> {
        self.node().map(|node| node.form)
    }

    /// Whether it is `None`.
    pub fn is_none(&self) -> bool {
        matches!(self, Self::None)
    }

    /// Whether it is `True`.
    pub fn is_true(&self) -> bool {
        matches!(self, Self::Bool(true))
    }

    /// Whether it is a dict of any class.
    pub fn is_dict(&self) -> bool {
        self.form() == Some(Form::Dict)
            || matches!(self.class(), Some("OrderedDict" | "defaultdict"))
            || !self.pairs().is_empty()
    }

    /// Whether it is a list or a tuple.
    pub fn is_sequence(&self) -> bool {
        matches!(self.form(), Some(Form::List | Form::Tuple))
    }

    /// A string.
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// An integer of Python or of NumPy.
    pub fn int(&self) -> Option<i64> {
        if let Self::Int(number) = self {
            return Some(*number);
        }
        let (Some("scalar"), [dtype, Self::Bytes(digits)]) = (self.class(), self.arguments())
        else {
            return None;
        };
        if dtype.state().at(1).text() == Some(">") || digits.len() > size_of::<i64>() {
            return None;
        }
        match dtype.argument(0).text()?.chars().next()? {
            'i' => Some(opcodes::signed(digits)),
            'u' => Some(opcodes::little_endian(0, digits)),
            _ => None,
        }
    }

    /// A whole number that is not negative.
    pub fn count(&self) -> Option<u64> {
        self.int()?.try_into().ok()
    }

    /// Any number.
    pub fn number(&self) -> Option<f64> {
        match self {
            Self::Float(number) => Some(*number),
            _ => self.int().map(|number| number as f64),
        }
    }

    /// A tuple, list or `torch.Size` with a number for each dimension of a tensor.
    pub fn counts(&self) -> Option<Vec<u64>> {
        let tuple = match self.class() {
            Some("Size") => self.argument(0),
            _ => self,
        };
        (tuple.is_sequence() && tuple.items().len() <= MAX_DIMS)
            .then(|| tuple.items().iter().map(Self::count).collect())?
    }

    /// A tensor that was read from a file.
    pub fn view(&self) -> Option<&View> {
        match self {
            Self::Tensor(array) => array.parts.first().filter(|view| view.shape == array.shape),
            _ => None,
        }
    }

    /// A global's name, without its module.
    pub fn name(&self) -> Option<&str> {
        let global = self.node().filter(|node| node.form == Form::Global)?;
        global.arguments.text()
    }

    /// The name of the class or function that made it.
    pub fn class(&self) -> Option<&str> {
        self.node()?.callee.name()
    }

    /// What a call was given.
    pub fn arguments(&self) -> &[Self] {
        self.node().map_or(&[], |node| node.arguments.items())
    }

    /// One of those.
    pub fn argument(&self, index: usize) -> &Self {
        self.arguments().get(index).unwrap_or(&NONE)
    }

    /// An object's attributes.
    pub fn state(&self) -> &Self {
        self.node().map_or(&NONE, |node| &node.state)
    }

    /// An attribute of an instance.
    pub fn field(&self, name: &str) -> &Self {
        self.state().get(name)
    }

    /// The items of a sequence or set.
    pub fn items(&self) -> &[Self] {
        self.node().map_or(&[], |node| &node.items)
    }

    /// One of those.
    pub fn at(&self, index: usize) -> &Self {
        self.items().get(index).unwrap_or(&NONE)
    }

    /// The keys and values of a dict.
    pub fn pairs(&self) -> &[(Self, Self)] {
        self.node().map_or(&[], |node| &node.pairs)
    }

    /// The entries of a dict whose keys are text.
    pub fn named(&self) -> impl Iterator<Item = (&str, &Self)> {
        let pairs = self.pairs().iter();
        pairs.filter_map(|(key, value)| Some((key.text()?, value)))
    }

    /// The value of a dict under a key that is a string.
    pub fn get(&self, key: &str) -> &Self {
        let found = self.named().find(|pair| pair.0 == key);
        found.map_or(&NONE, |pair| pair.1)
    }
}

/// Much as Python prints it, with only the length of what is long.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let is_flat =
            |items: &[Self]| items.len() <= SHOWN && items.iter().all(|item| item.node().is_none());
        let joined = |items: &[Self]| Vec::from_iter(items.iter().map(Self::to_string)).join(", ");
        match self {
            Self::None | Self::Token(..) => f.write_str("None"),
            Self::Bool(flag) => f.write_str(if *flag { "True" } else { "False" }),
            Self::Int(number) => write!(f, "{number}"),
            Self::Float(number) => write!(f, "{number:?}"),
            Self::Text(text) => write!(f, "{:.200}", format!("{text:?}")),
            Self::LongInt(digits) => write!(f, "an integer of {} bytes", digits.len()),
            Self::Bytes(bytes) => write!(f, "{} bytes", bytes.len()),
            Self::Tensor(array) => write!(f, "a tensor of {} {:?}", array.dtype, array.shape),
            Self::Node(node) => match (node.form, self.name().or(self.class())) {
                (Form::Tuple, _) if is_flat(&node.items) => write!(f, "({})", joined(&node.items)),
                (Form::List, _) if is_flat(&node.items) => write!(f, "[{}]", joined(&node.items)),
                (Form::Undecoded, _) => write!(f, "text of {} that is not UTF-8", self.at(1)),
                (Form::Global, Some(name)) => write!(f, "{}", name.escape_debug()),
                (_, Some(name)) if is_flat(self.arguments()) => {
                    write!(f, "{}({})", name.escape_debug(), joined(self.arguments()))
                }
                (_, Some(name)) => write!(f, "{}(...)", name.escape_debug()),
                _ => write!(f, "{} items", node.items.len() + node.pairs.len()),
            },
        }
    }
}
