//! Text to tokens, and back.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use demitasse_kernels::trim_heap;

use super::chat::{ChatTemplate, Message, Part};
use super::jinja;
use super::vocabulary::{Kind, Spelling, Vocabulary, named_token};
use super::words::{self, Words};
use crate::error::{Result, bail};
use crate::formats::gguf::{Metadata, read_metadata};
use crate::limits::Memory;

/// The tokenizer and the chat template of a GGUF file. A clone is cheap, and threads may share one.
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>);

struct Parts {
    vocabulary: Vocabulary,
    words: Words,
    template: Option<ChatTemplate>,
    first: Option<u32>,
}

impl Tokenizer {
    /// Reads the tokenizer of a GGUF file, and none of its weights.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let (path, memory) = (path.as_ref(), Memory::new(None));
        read_metadata(path, memory)
            .and_then(|metadata| Self::read(&metadata, memory))
            .map_err(|error| error.within(format_args!("{path:?}")))
    }

    pub(crate) fn read(metadata: &Metadata, memory: Memory) -> Result<Self> {
        let spelling = Words::spelling(metadata)?;
        let vocabulary = Vocabulary::read(metadata, spelling)?;
        let words = Words::read(metadata, &vocabulary, memory)?;
        trim_heap();
        let named = |name| named_token(metadata, name, vocabulary.len());
        // SentencePiece's own default.
        let usual = (spelling == Spelling::SentencePiece && vocabulary.len() > 1).then_some(1);
        let (first, last) = (named("bos")?.or(usual), named("eos")?);
        let source = metadata.get::<&str>("tokenizer.chat_template")?;
        let template = source.map(|source| ChatTemplate::new(source, first, last));
        let first = first.filter(|_| words.adds_first);
        Ok(Self(Arc::new(Parts { vocabulary, words, template, first })))
    }

    /// Runs the lazy initializers of the libraries behind it, so that no fork inherits one that is locked.
    #[doc(hidden)]
    pub fn fill_cells() -> Result<()> {
        words::fill_cells().and(jinja::render("", &[], &[]).map(drop))
    }

    /// The number of tokens.
    pub fn vocabulary_size(&self) -> usize {
        self.0.vocabulary.len()
    }

    /// The token with which this model's sequences must start, if it has one.
    pub fn first_token(&self) -> Option<u32> {
        self.0.first
    }

    /// The tokens that end an answer, in ascending order.
    pub fn end_tokens(&self) -> &[u32] {
        self.0.vocabulary.endings()
    }

    /// The source of the file's chat template.
    pub fn chat_template(&self) -> Option<&str> {
        self.0.template.as_ref().map(ChatTemplate::source)
    }

    /// The tokens of `text`, with no [first token](Self::first_token) and no control tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        self.append(text, false, &mut tokens).map(|()| tokens)
    }

    /// Like [`encode`](Self::encode), but reads the name of a control token, such as `<|im_end|>`,
    /// as that token. So `text` must not come from a stranger.
    pub fn encode_special(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        self.append(text, true, &mut tokens).map(|()| tokens)
    }

    /// A text for the model to continue: any first token, and then the tokens of `text`.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::from_iter(self.0.first);
        self.append(text, false, &mut tokens).map(|()| tokens)
    }

    /// A conversation as the file's template writes it, up to where the assistant's answer begins.
    /// Only the template makes control tokens, whatever the messages spell.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let Some(template) = &self.0.template else {
            bail!(Unsupported, "the file has no chat template, so it can only continue a text");
        };
        let mut tokens = Vec::new();
        for part in template.render(messages, &self.0.vocabulary)? {
            match part {
                Part::Text(text) => self.append(&text, false, &mut tokens)?,
                Part::Control(token) => tokens.push(token),
            }
        }
        // Some templates write the first token, and others leave it to the tokenizer.
        if let Some(first) = self.0.first.filter(|first| tokens.first() != Some(first)) {
            tokens.insert(0, first);
        }
        Ok(tokens)
    }

    /// The text of `tokens`, with control tokens by their names. Bytes that are not UTF-8, as when
    /// the tokens end within a character, become U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.0.vocabulary.check(tokens)?;
        let (mut bytes, mut before) = (Vec::new(), None);
        for &token in tokens {
            bytes.extend(self.bytes_after(before, token));
            before = Some(token);
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub(super) fn vocabulary(&self) -> &Vocabulary {
        &self.0.vocabulary
    }

    /// The bytes of `token`, without the space that encoding puts in front of a run of plain text.
    pub(super) fn bytes_after(&self, before: Option<u32>, token: u32) -> &[u8] {
        let Parts { vocabulary, words, .. } = &*self.0;
        let begins_run =
            before.is_none_or(|before| vocabulary.is_whole(before)) && !vocabulary.is_whole(token);
        match vocabulary.bytes(token) {
            [b' ', rest @ ..] if words.adds_space && begins_run => rest,
            bytes => bytes,
        }
    }

    fn append(&self, text: &str, reads_controls: bool, tokens: &mut Vec<u32>) -> Result<()> {
        let Parts { vocabulary, words, .. } = &*self.0;
        let mut done = 0;
        for (place, token) in vocabulary.find(text, |kind| reads_controls || kind != Kind::Control)
        {
            words.encode(&text[done..place.start], tokens)?;
            tokens.push(token);
            done = place.end;
        }
        words.encode(&text[done..], tokens)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer")
            .field("vocabulary_size", &self.vocabulary_size())
            .finish_non_exhaustive()
    }
}
