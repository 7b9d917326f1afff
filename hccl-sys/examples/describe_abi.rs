//! Prints the interface that this crate declares, in C's terms, as JSON: to compare with the headers of a CANN release.

use std::ffi::{c_char, c_void};
use std::mem::{align_of, offset_of, size_of};

use hccl_sys::*;
use serde_json::{Value, json};

fn c_type(rust: &str) -> String {
    let rust = rust.trim();
    if let Some(pointer) = rust.strip_prefix('*').map(str::trim) {
        return match pointer.strip_prefix("mut") {
            Some(target) => format!("{}*", c_type(target)),
            None => format!("const {}*", c_type(&pointer["const".len()..])),
        };
    }
    if let Some((element, len)) = rust.trim_matches(['[', ']']).split_once(';') {
        return format!("{}[{}]", c_type(element), len.trim());
    }
    match rust {
        "u8" | "u32" | "u64" => format!("uint{}_t", &rust[1..]),
        "i32" => "int32_t".into(),
        "usize" => "size_t".into(),
        "f32" => "float".into(),
        other => other.trim_start_matches("c_").into(),
    }
}

/// Sizes, offsets and values are those of the compiled items, and types are the text that declared them.
pub fn describe() -> Value {
    let mut abi = json!({});
    macro_rules! enums {
        ($($(#[$doc:meta])* $name:ident { $($variant:ident = $value:expr,)* })*) => {{$(
            abi["enums"][stringify!($name)]["size"] = json!(size_of::<$name>());
            $(abi["enums"][stringify!($name)]["values"][stringify!($variant)] = json!($variant.0);)*
        )*}};
    }
    macro_rules! aliases {
        ($($(#[$doc:meta])* $name:ident = $type:ty;)*) => {{
            $(abi["typedefs"][stringify!($name)] = json!(c_type(stringify!($type)));)*
        }};
    }
    macro_rules! constants {
        ($($name:ident: $type:ty = $value:expr;)*) => {{
            $(abi["constants"][stringify!($name)] = json!({"type": c_type(stringify!($type)), "value": $name});)*
        }};
    }
    macro_rules! records {
        ($($(#[$attribute:meta])* $kind:ident $name:ident { $($field:ident: $type:ty,)* })*) => {{$(
            let fields = [$(json!({
                "name": stringify!($field),
                "type": c_type(stringify!($type)),
                "offset": offset_of!($name, $field),
                "size": size_of::<$type>(),
            })),*];
            abi["structs"][stringify!($name)] =
                json!({"size": size_of::<$name>(), "align": align_of::<$name>(), "fields": fields});
        )*}};
    }
    macro_rules! functions {
        ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {{$(
            let params: &[String] = &[$(c_type(stringify!($type))),*];
            abi["functions"][stringify!($name)] = json!({"returns": c_type(stringify!($result)), "params": params});
        )*}};
    }
    include!("../src/abi/enums.rs");
    include!("../src/abi/aliases.rs");
    include!("../src/abi/constants.rs");
    include!("../src/abi/records.rs");
    include!("../src/abi/functions.rs");
    let config = HcclCommConfig::new(u32::MAX);
    let prefix: String = config
        .reserved
        .iter()
        .map(|byte: &c_char| format!("{byte:02x}"))
        .collect();
    macro_rules! defaults {
        ($($field:ident)*) => { json!({$(stringify!($field): config.$field),*}) };
    }
    let defaults = defaults!(
        hcclBufferSize hcclDeterministic hcclOpExpansionMode hcclRdmaTrafficClass hcclRdmaServiceLevel hcclWorldRankID
        hcclJobID aclGraphZeroCopyEnable hcclExecTimeOut hcclQos hcclSymWinMaxMemSizePerRank
    );
    abi["config"] = json!({"prefix_hex": prefix, "defaults": defaults});
    abi
}

#[allow(dead_code, reason = "a test includes this file for `describe`")]
fn main() {
    println!("{:#}", describe());
}
