//! The `tojson` filter of chat templates, which is Python's `json.dumps`. Jinja's own filter escapes
//! HTML, and takes other arguments.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, State, Value};

const MAX_INDENT: usize = 64;

pub(super) fn tojson(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (is_ascii, sorts_keys) = (flag("ensure_ascii")?, flag("sort_keys")?);
    options.assert_all_used()?;
    let text = String::new();
    let mut writer = Writer { state, text, paid: 0, indent, comma, colon, is_ascii, sorts_keys };
    writer.value(value, 0).map(|()| writer.text)
}

struct Writer<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    text: String,
    /// The bytes of `text` that have cost fuel. Its separators can be of any length.
    paid: usize,
    indent: Option<usize>,
    comma: String,
    colon: String,
    is_ascii: bool,
    sorts_keys: bool,
}

impl Writer<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.state.consume_fuel(1 + (self.text.len() - self.paid) as u64 / 64)?;
        self.paid = self.text.len();
        match value.kind() {
            ValueKind::None | ValueKind::Undefined => self.text += "null",
            ValueKind::Bool => self.text += if value.is_true() { "true" } else { "false" },
            ValueKind::Number => self.text += &value.to_string(),
            ValueKind::Map => self.members(value, ['{', '}'], depth)?,
            ValueKind::Seq | ValueKind::Iterable => self.members(value, ['[', ']'], depth)?,
            _ => self.string(&value.to_string()),
        }
        Ok(())
    }

    fn members(&mut self, value: &Value, brackets: [char; 2], depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let members = if is_map && self.sorts_keys {
            let mut keys = Vec::from_iter(value.try_iter()?);
            keys.sort();
            Value::from(keys)
        } else {
            value.clone()
        };
        self.text.push(brackets[0]);
        let mut is_empty = true;
        for mut member in members.try_iter()? {
            if !std::mem::take(&mut is_empty) {
                self.text += &self.comma;
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&member.to_string());
                self.text += &self.colon;
                member = value.get_item(&member)?;
            }
            self.value(&member, depth + 1)?;
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.text.push(brackets[1]);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.text.extend(["\n", &" ".repeat(indent * depth)]);
        }
    }

    fn string(&mut self, text: &str) {
        self.text.push('"');
        for letter in text.chars() {
            match letter {
                '"' | '\\' => self.text.extend(['\\', letter]),
                '\n' => self.text += "\\n",
                '\r' => self.text += "\\r",
                '\t' => self.text += "\\t",
                '\u{8}' => self.text += "\\b",
                '\u{c}' => self.text += "\\f",
                _ if letter < ' ' || self.is_ascii && letter > '~' => {
                    for unit in letter.encode_utf16(&mut [0; 2]) {
                        self.text += &format!("\\u{unit:04x}");
                    }
                }
                _ => self.text.push(letter),
            }
        }
        self.text.push('"');
    }
}
