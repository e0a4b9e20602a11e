//! A file's settings, by key.

use std::collections::BTreeMap;
use std::fmt;

use crate::error::{Result, bail};

#[derive(Debug, Default)]
pub(crate) struct Metadata(pub(super) BTreeMap<String, Value>);

/// Numbers of every width are held alike, since writers disagree about which to use.
#[derive(Debug)]
pub(crate) enum Value {
    Bool(bool),
    Integer(i64),
    Float(f32),
    Text(Vec<u8>),
    /// Booleans too, as 0 and 1.
    Integers(Vec<i64>),
    Floats(Vec<f32>),
    Strings(Strings),
}

/// A list of strings in one buffer, since a vocabulary has hundreds of thousands. They need not be UTF-8.
#[derive(Debug, Default)]
pub(crate) struct Strings {
    pub(super) bytes: Vec<u8>,
    pub(super) ends: Vec<usize>,
}

impl Strings {
    pub(crate) fn len(&self) -> usize {
        self.ends.len()
    }

    #[cfg(feature = "text")]
    pub(crate) fn get(&self, index: usize) -> &[u8] {
        &self.bytes[index.checked_sub(1).map_or(0, |last| self.ends[last])..self.ends[index]]
    }

    #[cfg(feature = "text")]
    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        (0..self.len()).map(|index| self.get(index))
    }
}

impl Metadata {
    /// `None` if the key is absent. A value of another type is an error.
    pub(crate) fn get<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.0.get(key) else { return Ok(None) };
        match T::from_value(value) {
            None => bail!(Format, "{key} is {value}, but must be {}", T::RULE),
            setting => Ok(setting),
        }
    }

    pub(crate) fn require<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<T> {
        match self.get(key)? {
            Some(setting) => Ok(setting),
            None => bail!(Format, "the metadata lacks {key}"),
        }
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }
}

/// A type that a value can be read as.
pub(crate) trait Setting<'a>: Sized {
    /// What the value must be.
    const RULE: &'static str;

    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! setting {
    ($type:ty, $rule:literal, $($pattern:pat => $setting:expr),+) => {
        impl<'a> Setting<'a> for $type {
            const RULE: &'static str = $rule;

            fn from_value(value: &'a Value) -> Option<Self> {
                match value {
                    $($pattern => $setting,)+
                    _ => None,
                }
            }
        }
    };
}

setting!(bool, "true or false", &Value::Bool(flag) => Some(flag));
setting!(
    usize,
    "a whole number from 0 to 4294967295",
    &Value::Integer(number) => u32::try_from(number).ok()?.try_into().ok()
);
setting!(
    f32,
    "a finite number",
    &Value::Float(number) => number.is_finite().then_some(number),
    &Value::Integer(number) => Some(number as f32)
);
setting!(&'a str, "text in UTF-8", Value::Text(bytes) => str::from_utf8(bytes).ok());
setting!(&'a Strings, "a list of strings", Value::Strings(list) => Some(list));
setting!(Vec<i64>, "a list of whole numbers", Value::Integers(list) => Some(list.clone()));
setting!(Vec<f32>, "a list of floats", Value::Floats(list) => Some(list.clone()));

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(flag) => flag.fmt(f),
            Self::Integer(number) => number.fmt(f),
            Self::Float(number) => write!(f, "{number:?}"),
            Self::Text(bytes) => write!(f, "{:?}", String::from_utf8_lossy(bytes)),
            Self::Integers(list) => write!(f, "a list of {} whole numbers", list.len()),
            Self::Floats(list) => write!(f, "a list of {} floats", list.len()),
            Self::Strings(list) => write!(f, "a list of {} strings", list.len()),
        }
    }
}
