//! Applying a chat template so that only the template makes control tokens.
//!
//! A template may cut, join and change the messages, so nothing done to them beforehand can keep
//! them from spelling a control token. The template's own tokens are marked instead: before it runs,
//! each one in its source gets a random number in front, which no message can know.
//!
//! A few templates put a token together, as in `'<|' + role + '|>'`. A first run on stand-in messages
//! shows which. Those tokens count without a mark, if the real run has just the same ones.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use super::jinja;
use super::vocabulary::{Kind, Vocabulary};
use crate::error::{ErrorKind, Result, ensure};

/// The form that BitNet was trained on. Its published file has a placeholder in another, with which the model
/// never ends its turn.
const BITNET: &str = "{% for turn in messages %}{{ turn.role | capitalize }}: {{ turn.content | trim }}\
                      <|eot_id|>{% endfor %}Assistant: ";

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: "system", "user" or "assistant", or another word that the template knows.
    pub role: String,
    /// What they say.
    pub content: String,
}

impl Message {
    /// A message with this role and content.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

pub(super) enum Part {
    Text(String),
    Control(u32),
}

pub(super) struct ChatTemplate {
    source: String,
    /// The tokens that a template may use by name.
    named: [(&'static str, Option<u32>); 2],
}

impl ChatTemplate {
    pub(super) fn new(source: &str, first: Option<u32>, last: Option<u32>) -> Self {
        let source = if source.contains("BITNETAssistant") { BITNET } else { source };
        Self { source: source.into(), named: [("bos_token", first), ("eos_token", last)] }
    }

    pub(super) fn source(&self) -> &str {
        &self.source
    }

    pub(super) fn render(
        &self,
        messages: &[Message],
        vocabulary: &Vocabulary,
    ) -> Result<Vec<Part>> {
        check(messages)?;
        let marks = Marks { vocabulary, own: random_digits(), breaker: random_digits() };
        let source = marks.mark_source(&self.source);
        let named = self.named.map(|(name, token)| {
            let spelling = token.map_or(&[][..], |token| vocabulary.bytes(token));
            (name, marks.mark(&String::from_utf8_lossy(spelling)))
        });
        let run = |edit: &dyn Fn(&str) -> String| {
            let edited = messages.iter().map(|message| (&*message.role, edit(&message.content)));
            jinja::render(&source, &Vec::from_iter(edited), &named)
        };

        let stand_in = |content: &str| if content.is_empty() { "" } else { "x" }.to_owned();
        // A template that refuses the stand-ins may still take the messages.
        let composed = match run(&stand_in) {
            Err(refusal) if refusal.kind() == ErrorKind::Value => Vec::new(),
            text => marks.split(&text?, |_| true).1,
        };
        let text = if composed.is_empty() {
            run(&str::to_owned)?
        } else {
            run(&|content| marks.break_up(content))?
        };
        let (parts, unmarked) = marks.split(&text, |token| composed.contains(&token));
        ensure!(
            unmarked == composed,
            Value,
            "the messages together spell a control token that this chat template also puts \
             together, so the two cannot be told apart"
        );
        Ok(parts)
    }
}

fn check(messages: &[Message]) -> Result<()> {
    ensure!(!messages.is_empty(), Value, "there are no messages");
    for (at, Message { role, .. }) in messages.iter().enumerate() {
        let is_word = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
        ensure!(
            !role.is_empty() && role.chars().all(is_word),
            Value,
            "messages[{at}] has the role {role:?}, but that must be a word such as \"user\""
        );
    }
    Ok(())
}

/// Digits pass unchanged through a change of case, trimming and JSON.
fn random_digits() -> String {
    let state = RandomState::new();
    format!("{:020}{:020}", state.hash_one(0), state.hash_one(1))
}

struct Marks<'a> {
    vocabulary: &'a Vocabulary,
    /// Goes before each of the template's control tokens.
    own: String,
    /// Goes within a control token that a message spells, until the template has run.
    breaker: String,
}

impl Marks<'_> {
    fn mark(&self, text: &str) -> String {
        self.insert(text, &self.own, |found| Some(found.start))
    }

    /// A token that the template only looks for in the messages stays as they would spell it.
    fn mark_source(&self, source: &str) -> String {
        const QUOTES: [char; 2] = ['\'', '"'];

        self.insert(source, &self.own, |found| {
            let before = source[..found.start].strip_suffix(QUOTES).unwrap_or_default();
            let after = source[found.end..].strip_prefix(QUOTES).unwrap_or_default();
            let is_sought = [".split(", ".startswith(", ".endswith(", ".replace("]
                .iter()
                .any(|call| before.ends_with(call))
                || !before.is_empty()
                    && [" in ", " not in "].iter().any(|test| after.starts_with(test));
            (!is_sought).then_some(found.start)
        })
    }

    fn break_up(&self, text: &str) -> String {
        self.insert(text, &self.breaker, |found| Some(text.ceil_char_boundary(found.start + 1)))
    }

    fn insert(
        &self,
        text: &str,
        mark: &str,
        place: impl Fn(Range<usize>) -> Option<usize>,
    ) -> String {
        let (mut marked, mut done) = (String::new(), 0);
        let tokens = self.vocabulary.find(text, |kind| kind == Kind::Control);
        for at in tokens.filter_map(|(found, _)| place(found)) {
            marked.extend([&text[done..at], mark]);
            done = at;
        }
        marked + &text[done..]
    }

    /// Cuts `text` at the marked tokens, and at the others that are `allowed`, which it also lists.
    fn split(&self, text: &str, allowed: impl Fn(u32) -> bool) -> (Vec<Part>, Vec<u32>) {
        let plain = |text: &str| Part::Text(text.replace(&self.breaker, ""));
        let (mut parts, mut unmarked) = (Vec::new(), Vec::new());
        for (at, piece) in text.split(&self.own).enumerate() {
            let mut done = 0;
            for (found, token) in self.vocabulary.find(piece, |kind| kind == Kind::Control) {
                let is_marked = at > 0 && found.start == 0;
                if is_marked || allowed(token) {
                    parts.extend([plain(&piece[done..found.start]), Part::Control(token)]);
                    unmarked.extend((!is_marked).then_some(token));
                    done = found.end;
                }
            }
            parts.push(plain(&piece[done..]));
        }
        (parts, unmarked)
    }
}
