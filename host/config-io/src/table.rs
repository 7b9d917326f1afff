//! Records from JSON lines, a JSON list or CSV, each with its line number.

use serde_json::{Map, Value};

use crate::Error;
use crate::input::parse_json;

pub struct Record {
    pub place: String,
    pub value: Result<Value, Error>,
}

/// `key` is a column that the header of a CSV file must have, which tells it from a title.
pub fn records(text: &str, place: &str, key: &str) -> Result<Vec<Record>, Error> {
    let mut records = if text.trim_start().starts_with(['{', '[']) {
        from_json(text, place)?
    } else {
        from_csv(text, place, key)?
    };
    for fields in records
        .iter_mut()
        .filter_map(|record| record.value.as_mut().ok())
    {
        drop_blanks(fields);
    }
    Ok(records)
}

/// Spreadsheets and pandas have many spellings for "not given".
fn drop_blanks(value: &mut Value) {
    let Value::Object(fields) = value else { return };
    let blank = |text: &str| {
        ["", "nan", "null", "na", "n/a", "#n/a"].contains(&text.trim().to_lowercase().as_str())
    };
    fields.retain(|_, value| !value.as_str().is_some_and(blank));
    fields.values_mut().for_each(drop_blanks);
}

fn from_json(text: &str, place: &str) -> Result<Vec<Record>, Error> {
    let numbered = |(index, value)| Record {
        place: format!("{place}, record {}", index + 1usize),
        value: Ok(value),
    };
    match parse_json(text, place) {
        Ok(Value::Array(values)) => {
            return Ok(values.into_iter().enumerate().map(numbered).collect());
        }
        Ok(value) => return Ok(vec![numbered((0, value))]),
        Err(error) if text.trim_start().starts_with('[') => return Err(error),
        Err(_) => {}
    }
    let lines = (1..)
        .zip(text.lines())
        .filter(|(_, line)| !line.trim().is_empty());
    let record = |(number, line): (u64, &str)| {
        let place = format!("{place}, line {number}");
        Record {
            value: parse_json(line, &place),
            place,
        }
    };
    Ok(lines.map(record).collect())
}

fn column_name(cell: &str) -> String {
    cell.trim().to_lowercase().replace([' ', '-'], "_")
}

fn from_csv(text: &str, place: &str, key: &str) -> Result<Vec<Record>, Error> {
    for delimiter in *b",;\t|" {
        let mut builder = csv::ReaderBuilder::new();
        let mut reader = builder
            .has_headers(false)
            .flexible(true)
            .delimiter(delimiter)
            .from_reader(text.as_bytes());
        // Text that is already UTF-8, in rows of any length, cannot fail to parse.
        let mut rows = reader.records().map_while(Result::ok);
        let names = |row: csv::StringRecord| row.iter().map(column_name).collect::<Vec<_>>();
        let is_header =
            |names: &Vec<String>| names.len() > 1 && names.iter().any(|name| name == key);
        let Some(header) = rows.by_ref().take(20).map(names).find(is_header) else {
            continue;
        };
        let mut seen = std::collections::BTreeSet::new();
        if let Some(twice) = header
            .iter()
            .find(|name| !name.is_empty() && !seen.insert(*name))
        {
            return Err(Error::invalid(
                place,
                format!("the header has two columns named {twice:?}"),
            ));
        }
        let rows: Vec<_> = rows
            .filter(|row| row.iter().any(|cell| !cell.trim().is_empty()))
            .collect();
        let decimal_comma = rows
            .iter()
            .flat_map(|row| header.iter().zip(row))
            .filter(|(name, _)| !is_never_a_fraction(name))
            .any(|(_, cell)| Punctuated::of(cell, ',').is_some_and(|n| !n.could_be_thousands));
        let record = |row: &csv::StringRecord| {
            let place = format!(
                "{place}, line {}",
                row.position().map_or(0, csv::Position::line)
            );
            Record {
                value: from_row(&header, row, decimal_comma, &place),
                place,
            }
        };
        return Ok(rows.iter().map(record).collect());
    }
    Err(Error::invalid(
        place,
        format!("expected JSON lines, or CSV whose header has a {key:?} column"),
    ))
}

/// Whether a comma in this column is just a comma, as in the list `7,5`.
fn is_never_a_fraction(column: &str) -> bool {
    ["id", "stage_layers"].contains(&column) || column.starts_with("recompute_module_layers")
}

/// A number with one comma or point in it.
struct Punctuated {
    could_be_thousands: bool,
}

impl Punctuated {
    fn of(cell: &str, mark: char) -> Option<Self> {
        let (whole, fraction) = cell.trim().split_once(mark)?;
        format!("{whole}.{fraction}").parse::<f64>().ok()?;
        Some(Self {
            could_be_thousands: fraction.len() == 3
                && (1..=3).contains(&whole.len())
                && !whole.starts_with('0'),
        })
    }
}

/// Columns such as `model.hidden_size` become nested keys.
fn from_row(
    header: &[String],
    row: &csv::StringRecord,
    decimal_comma: bool,
    place: &str,
) -> Result<Value, Error> {
    if row.len()
        < header
            .iter()
            .rposition(|name| !name.is_empty())
            .map_or(0, |last| last + 1)
        || row
            .iter()
            .skip(header.len())
            .any(|cell| !cell.trim().is_empty())
    {
        return Err(Error::invalid(
            place,
            format!(
                "the row has {} cells, but the header has {}",
                row.len(),
                header.len()
            ),
        ));
    }
    let (mut fields, mut nested) = (Map::new(), Map::new());
    for (name, cell) in header
        .iter()
        .zip(row)
        .filter(|(_, cell)| !cell.trim().is_empty())
    {
        // A number whose meaning is in doubt stays text that no reader takes for one, and says why
        // if it is needed.
        let doubtful = |reading| format!("{} ({reading}?)", cell.trim());
        let cell = match (Punctuated::of(cell, ','), Punctuated::of(cell, '.')) {
            _ if is_never_a_fraction(name) => cell.trim().to_owned(),
            (Some(_), _) if decimal_comma => cell.trim().replace(',', "."),
            (Some(_), _) => doubtful("decimals or thousands"),
            (
                _,
                Some(Punctuated {
                    could_be_thousands: true,
                }),
            ) if decimal_comma => doubtful("thousands or decimals"),
            _ => cell.trim().to_owned(),
        };
        match name.split_once('.') {
            Some((outer, inner)) => nested.entry(outer).or_insert(Value::Null)[inner] = cell.into(),
            None => drop(fields.insert(name.clone(), cell.into())),
        }
    }
    fields.extend(nested);
    Ok(fields.into())
}
