//! Records from JSON lines, a JSON list or CSV, each with its line number.

use serde_json::{Map, Value};

use crate::Error;
use crate::input::{decode, parse_json};

pub struct Record {
    pub place: String,
    pub value: Result<Value, Error>,
}

/// `key` is a column that the header of a CSV file must have, which tells it from a title.
pub fn records(text: &str, place: &str, key: &str) -> Result<Vec<Record>, Error> {
    let text = &decode(text.as_bytes());
    let mut records = if text.trim_start().starts_with(['{', '[']) {
        from_json(text, place)?
    } else {
        from_csv(text, place, key)?
    };
    let values = records.iter_mut().map(|record| &mut record.value);
    values.flatten().for_each(drop_blanks);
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
        let value = parse_json(line, &place);
        Record { place, value }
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
        let mut named = header.iter().filter(|name| !name.is_empty());
        if let Some(twice) = named.find(|name| !seen.insert(*name)) {
            let problem = format!("the header has two columns named {twice:?}");
            return Err(Error::invalid(place, problem));
        }
        let rows = Vec::from_iter(rows.filter(|row| !row.iter().all(is_blank)));
        // One number such as 0,25 shows that the whole table writes its decimals so.
        let decimal_comma = rows
            .iter()
            .flat_map(|row| header.iter().zip(row))
            .filter(|(name, _)| !is_never_a_fraction(name))
            .any(|(_, cell)| mark_in(cell, ',') == Some(Mark::Decimal));
        let record = |row: &csv::StringRecord| {
            let line = row.position().map_or(0, csv::Position::line);
            let place = format!("{place}, line {line}");
            let value = from_row(&header, row, decimal_comma, &place);
            Record { place, value }
        };
        return Ok(rows.iter().map(record).collect());
    }
    let problem = format!("expected JSON lines, or CSV whose header has a {key:?} column");
    Err(Error::invalid(place, problem))
}

fn is_blank(cell: &str) -> bool {
    cell.trim().is_empty()
}

/// Whether a comma in this column is just a comma, as in the list `7,5`.
fn is_never_a_fraction(column: &str) -> bool {
    ["id", "stage_layers"].contains(&column) || column.starts_with("recompute_module_layers")
}

/// What the one comma or point in a number can be.
#[derive(PartialEq)]
enum Mark {
    Decimal,
    DecimalOrThousands,
}

fn mark_in(cell: &str, mark: char) -> Option<Mark> {
    let (whole, fraction) = cell.trim().split_once(mark)?;
    format!("{whole}.{fraction}").parse::<f64>().ok()?;
    Some(match (whole.len(), fraction.len()) {
        (1..=3, 3) if !whole.starts_with('0') => Mark::DecimalOrThousands,
        _ => Mark::Decimal,
    })
}

/// Columns such as `model.hidden_size` become nested keys.
fn from_row(
    header: &[String],
    row: &csv::StringRecord,
    decimal_comma: bool,
    place: &str,
) -> Result<Value, Error> {
    let (cells, columns) = (row.len(), header.len());
    let lacks_cells = header.iter().skip(cells).any(|name| !name.is_empty());
    if lacks_cells || !row.iter().skip(columns).all(is_blank) {
        let problem = format!("the row has {cells} cells, but the header has {columns}");
        return Err(Error::invalid(place, problem));
    }
    let (mut fields, mut nested) = (Map::new(), Map::new());
    for (name, cell) in header.iter().zip(row).filter(|(_, cell)| !is_blank(cell)) {
        // A number whose meaning is in doubt gets the doubt appended. It is then no number, and if
        // its column is read, the error shows why.
        let cell = cell.trim();
        let cell = match (mark_in(cell, ','), mark_in(cell, '.')) {
            _ if is_never_a_fraction(name) => cell.to_owned(),
            (Some(_), _) if decimal_comma => cell.replace(',', "."),
            (Some(_), _) => format!("{cell} (decimals or thousands?)"),
            (_, Some(Mark::DecimalOrThousands)) if decimal_comma => {
                format!("{cell} (thousands or decimals?)")
            }
            _ => cell.to_owned(),
        };
        match name.split_once('.') {
            Some((outer, inner)) => nested.entry(outer).or_insert(Value::Null)[inner] = cell.into(),
            None => drop(fields.insert(name.clone(), cell.into())),
        }
    }
    fields.extend(nested);
    Ok(fields.into())
}
