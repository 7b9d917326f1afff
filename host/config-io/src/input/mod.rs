//! Tolerant reading of text, JSON, TOML, names and sizes.
//!
//! ```
//! use shardwright_config_io::input::{Fields, parse_json, parse_size};
//!
//! let value = parse_json("\u{feff}{\"rows\": 4096.0, \"limit\": Infinity}", "rules.json")?;
//! let fields = Fields::new(&value, "rules.json")?;
//! assert_eq!(fields.required("rows", Fields::count)?, 4096);
//! let error = fields.only(&["row", "limit"]).unwrap_err();
//! assert_eq!(error.to_string(), "rules.json: unknown key \"rows\"; did you mean \"row\"?");
//! assert_eq!(parse_size("64MiB")?, 64 << 20);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod fields;
mod names;
mod size;
mod text;

pub use fields::Fields;
pub use names::{did_you_mean, unknown_name};
pub use size::{SizeError, parse_count, parse_size};
pub use text::{CONFIG_LIMIT, parse_json, parse_toml, read_json, read_text, read_toml};
