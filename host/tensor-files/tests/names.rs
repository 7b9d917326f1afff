//! Names and text in pickles are refused or kept, and never changed.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use shardwright_tensor_files::pickle::Value;
use shardwright_tensor_files::publish::Target;
use shardwright_tensor_files::torch::{archive, file, nested};
use shardwright_tensor_files::{Catalog, Error};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

/// BINUNICODE is Python 3's `str`, and BINSTRING is Python 2's.
const TEXT_OPCODES: [u8; 2] = [b'X', b'T'];
/// How Python pickles the lone surrogate that stands for a byte of a file's name.
const SURROGATE: &[u8] = b"w\xed\xb3\xbf";

fn text(opcode: u8, bytes: &[u8]) -> Vec<u8> {
    [&[opcode], &(bytes.len() as u32).to_le_bytes()[..], bytes].concat()
}

/// Opens a `torch.save` file that holds a dict with one pickled key and value.
fn open(catalog: &mut Catalog, key: &[u8], value: &[u8]) -> Result<Value, Error> {
    let path = catalog.path().to_owned();
    let mut zip = ZipWriter::new(File::create(&path).unwrap());
    let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    zip.start_file("archive/data.pkl", stored).unwrap();
    zip.write_all(&[b"\x80\x02}", key, value, b"s."].concat())
        .unwrap();
    zip.finish().unwrap();
    file::open(&mut catalog.sources, &path, None)
}

#[test]
fn a_key_that_is_not_utf8_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let mut catalog = Catalog::new(&folder.path().join("in.pt"));
    for opcode in TEXT_OPCODES {
        let error = open(&mut catalog, &text(opcode, SURROGATE), b"N").unwrap_err();
        let cause = r#"the name or key "w\xed\xb3\xbf" is not valid UTF-8"#;
        assert!(error.to_string().ends_with(cause), "{error}");
        let sound = open(&mut catalog, &text(opcode, "é".as_bytes()), b"\x88").unwrap();
        assert!(sound.get("é").is_true());
    }
}

#[test]
fn other_text_that_is_not_utf8_is_written_back_as_it_came() {
    for opcode in TEXT_OPCODES {
        let folder = tempfile::tempdir().unwrap();
        let mut catalog = Catalog::new(&folder.path().join("in.pt"));
        let pickled = text(opcode, SURROGATE);
        let value = open(&mut catalog, &text(b'X', b"data"), &pickled).unwrap();
        assert_eq!(value.get("data").text(), None);

        let path = folder.path().join("out.pt");
        let file = File::create(&path).unwrap();
        let target = Target::new(file, path);
        archive::write_value(&catalog.finish().unwrap(), &target, &value).unwrap();
        let written = fs::read(&target.path).unwrap();
        assert!(written.windows(pickled.len()).any(|part| part == pickled));
    }
}

#[test]
fn two_entries_cannot_share_a_dotted_name() {
    let path = Path::new("extra.pt");
    let inner = Value::dict([("b", Value::Int(1))]);
    let value = Value::dict([("a", inner), ("a.b", Value::Int(2))]);
    let error = nested::add_entries(&mut Catalog::new(path), path, &[], &value).unwrap_err();
    let message = r#"extra.pt: two of its values have the name "a.b""#;
    assert_eq!(error.to_string(), message);
}

#[test]
fn an_ordered_dict_of_python_2_has_its_entries() {
    let folder = tempfile::tempdir().unwrap();
    let mut catalog = Catalog::new(&folder.path().join("in.pt"));
    // OrderedDict([["w", 7], ["b", 8]]), as its __reduce__ spelt it there.
    let pickled = b"ccollections\nOrderedDict\n](](U\x01wK\x07e](U\x01bK\x08ee\x85R";
    let value = open(&mut catalog, &text(b'T', b"m"), pickled).unwrap();
    let entries = value.get("m").named().map(|(key, one)| (key, one.int()));
    assert_eq!(Vec::from_iter(entries), [("w", Some(7)), ("b", Some(8))]);
}
