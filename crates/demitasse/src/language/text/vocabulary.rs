//! What each token stands for, and where a text spells a token that is never merged from parts.

use std::ops::Range;

use crate::error::{Result, bail, ensure};
use crate::formats::gguf::{Metadata, Strings};

/// Tokens that end an answer. Files name only one or two, and often give the others a wrong type.
const ENDINGS: [&str; 21] = [
    "<EOT>",
    "<PAD>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<fim_pad>",
    "<reponame>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|file_sep|>",
    "<|fim_pad|>",
    "<|im_end|>",
    "<|repo_name|>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "[PAD]",
];

/// This ends an answer only if the file makes it a control token, since it is also a tag of HTML.
const TAG_ENDING: &str = "</s>";

/// The `tokenizer.ggml.*_token_id` keys that name tokens which end an answer.
const ENDING_KEYS: [&str; 6] = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"];

/// Tokens that begin a turn, and so are control tokens whatever type a file gives them.
const OPENINGS: [&str; 2] = ["<start_of_turn>", "<|im_start|>"];

/// SentencePiece's spelling of a space.
pub(super) const SPACE: &str = "\u{2581}";

/// How a file spells its ordinary tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spelling {
    /// With a printable character for each byte.
    ByteLevel,
    /// As text, with [`SPACE`] for a space, and `<0x41>` for a single byte.
    SentencePiece,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Text that is merged from smaller tokens.
    Normal,
    /// Text that is one token wherever it occurs.
    UserDefined,
    /// A mark for the model, such as the end of a turn.
    Control,
    Byte,
    /// Padding, which stands for no text.
    Unused,
}

pub(super) struct Vocabulary {
    /// The bytes that the tokens stand for, one after another.
    bytes: Vec<u8>,
    ends: Vec<usize>,
    kinds: Vec<Kind>,
    /// The control and user-defined tokens, in the order of their bytes.
    whole: Vec<u32>,
    /// In ascending order.
    endings: Vec<u32>,
}

impl Vocabulary {
    pub(super) fn read(metadata: &Metadata, spelling: Spelling) -> Result<Self> {
        let tokens: &Strings = metadata.require("tokenizer.ggml.tokens")?;
        let len = tokens.len();
        ensure!(
            (1..1 << 24).contains(&len),
            Format,
            "tokenizer.ggml.tokens has {len} tokens, but must have from 1 to 2^24 - 1"
        );
        let types = metadata.get::<Vec<i64>>("tokenizer.ggml.token_type")?;
        let types = types.unwrap_or_else(|| vec![1; len]);
        check_len("tokenizer.ggml.token_type", types.len(), len)?;

        let (mut bytes, mut ends, mut kinds) = (Vec::new(), Vec::new(), Vec::new());
        let (mut whole, mut endings) = (Vec::new(), Vec::new());
        // A template writes these two by name. But some files name ordinary text, which must stay so.
        let named = [named_token(metadata, "bos", len)?, named_token(metadata, "eos", len)?];
        for (id, (token, code)) in (0..).zip(tokens.iter().zip(types)) {
            let text = str::from_utf8(token).unwrap_or_default();
            let is_ending = ENDINGS.contains(&text) || (text, code) == (TAG_ENDING, 3);
            let kind = match code {
                _ if is_ending || OPENINGS.contains(&text) => Kind::Control,
                _ if named.contains(&Some(id)) && text.starts_with('<') && text.ends_with('>') => {
                    Kind::Control
                }
                1 => Kind::Normal,
                2 | 3 => Kind::Control,
                4 => Kind::UserDefined,
                0 | 5 => Kind::Unused,
                6 => Kind::Byte,
                _ => bail!(Format, "token {id} has the type {code}, but types go from 0 to 6"),
            };
            match kind {
                Kind::Normal if !text.is_empty() => spelling.decode(text, &mut bytes),
                Kind::Normal | Kind::Control | Kind::UserDefined => bytes.extend(token),
                Kind::Byte => bytes.push(byte_of(id, text)?),
                Kind::Unused => {}
            }
            let is_whole = matches!(kind, Kind::Control | Kind::UserDefined) && !text.is_empty();
            whole.extend(is_whole.then_some(id));
            endings.extend(is_ending.then_some(id));
            ends.push(bytes.len());
            kinds.push(kind);
        }
        for name in ENDING_KEYS {
            endings.extend(named_token(metadata, name, len)?);
        }
        endings.sort_unstable();
        endings.dedup();
        let vocabulary = Self { bytes, ends, kinds, whole: Vec::new(), endings };
        whole.sort_by_key(|&token| vocabulary.bytes(token));
        Ok(Self { whole, ..vocabulary })
    }

    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(super) fn bytes(&self, token: u32) -> &[u8] {
        let start = token.checked_sub(1).map_or(0, |before| self.ends[before as usize]);
        &self.bytes[start..self.ends[token as usize]]
    }

    pub(super) fn kind(&self, token: u32) -> Kind {
        self.kinds[token as usize]
    }

    pub(super) fn is_whole(&self, token: u32) -> bool {
        matches!(self.kind(token), Kind::Control | Kind::UserDefined)
    }

    pub(super) fn endings(&self) -> &[u32] {
        &self.endings
    }

    pub(super) fn check(&self, tokens: &[u32]) -> Result<()> {
        let len = self.len();
        match tokens.iter().position(|&token| token as usize >= len) {
            Some(at) => {
                bail!(Index, "tokens[{at}] is {}, but the vocabulary has {len} tokens", tokens[at])
            }
            None => Ok(()),
        }
    }

    /// The control or user-defined tokens that `text` spells and that are `wanted`, from the left.
    /// Of those that start at one place, the longest counts.
    pub(super) fn find<'a>(
        &'a self,
        text: &'a str,
        wanted: impl Fn(Kind) -> bool + 'a,
    ) -> impl Iterator<Item = (Range<usize>, u32)> + 'a {
        let mut from = 0;
        std::iter::from_fn(move || {
            let at = |start| Some((start, self.longest(&text.as_bytes()[start..], &wanted)?));
            let (start, token) = (from..text.len()).find_map(at)?;
            from = start + self.bytes(token).len();
            Some((start..from, token))
        })
    }

    fn longest(&self, text: &[u8], wanted: impl Fn(Kind) -> bool) -> Option<u32> {
        let (mut candidates, mut found) = (&self.whole[..], None);
        for (depth, byte) in text.iter().enumerate() {
            let next = |token: &u32| self.bytes(*token).get(depth);
            candidates = &candidates[candidates.partition_point(|t| next(t) < Some(byte))..];
            candidates = &candidates[..candidates.partition_point(|t| next(t) == Some(byte))];
            let Some(&shortest) = candidates.first() else { break };
            if self.bytes(shortest).len() == depth + 1 && wanted(self.kind(shortest)) {
                found = Some(shortest);
            }
        }
        found
    }
}

impl Spelling {
    fn decode(self, token: &str, bytes: &mut Vec<u8>) {
        for letter in token.chars() {
            let byte = match self {
                Self::ByteLevel => byte_level_byte(letter),
                Self::SentencePiece => SPACE.starts_with(letter).then_some(b' '),
            };
            match byte {
                Some(byte) => bytes.push(byte),
                None => bytes.extend(letter.encode_utf8(&mut [0; 4]).bytes()),
            }
        }
    }
}

/// The byte that a byte-level vocabulary spells as `letter`. Latin-1's visible characters stand for
/// themselves, and the other 68 bytes follow in order from U+0100.
pub(super) fn byte_level_byte(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}

fn byte_of(id: u32, text: &str) -> Result<u8> {
    let digits = text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
        Some(byte) => Ok(byte),
        None => bail!(Format, "token {id} is {text:?}, but a byte must be spelled as in <0x41>"),
    }
}

/// The token that the file gives a role, such as "bos". Converters write -1, as 32 bits, for none.
pub(super) fn named_token(metadata: &Metadata, name: &str, len: usize) -> Result<Option<u32>> {
    let key = format!("tokenizer.ggml.{name}_token_id");
    match metadata.get::<usize>(&key)?.filter(|&token| token != u32::MAX as usize) {
        Some(token) if token >= len => {
            bail!(Format, "{key} is {token}, but the vocabulary has {len} tokens")
        }
        token => Ok(token.map(|token| token as u32)),
    }
}

pub(super) fn check_len(key: &str, len: usize, tokens: usize) -> Result<()> {
    ensure!(len == tokens, Format, "{key} has {len} entries, but there are {tokens} tokens");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_has_one_letter() {
        let mut bytes = Vec::from_iter(('\0'..'\u{400}').filter_map(byte_level_byte));
        bytes.sort_unstable();
        assert_eq!(bytes, Vec::from_iter(0..=255));
        assert_eq!(['Ġ', 'Ċ', 'a'].map(byte_level_byte), [b' ', b'\n', b'a'].map(Some));
    }
}
