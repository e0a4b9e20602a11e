//! Plain text to tokens, by a `tokenizers` pipeline that is built from the file's metadata.
//!
//! The pipeline is not told of control tokens, so no merge can make one.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use tokenizers::models::bpe::{BPE, BpeConfig, Merges, Vocab};
use tokenizers::pipeline::{Model, PostProcessor, PreTokenizer};
use tokenizers::pre_tokenizers::{Digits, Sequence, Split, SplitPattern};
use tokenizers::vocab::AddedVocabulary;
use tokenizers::{EncodeOptions, SplitDelimiterBehavior};

use super::vocabulary::{
    Kind, SPACE, Spelling, Vocabulary, byte_level_byte, check_len, named_token,
};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::formats::gguf::{Metadata, Strings};
use crate::limits::Memory;

/// About what a token or a merge takes while the pipeline is built.
const ENTRY_BYTES: usize = 160;

// The library knows these patterns by their exact text, and runs them without a regex engine.
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// What the name of a pre-tokenizer implies.
#[derive(Clone, Copy, Default)]
struct Rules {
    /// Matches each word. Merges stay within one.
    pattern: &'static str,
    /// Each digit is split off first.
    splits_digits: bool,
    /// A word that is a token is not merged from its bytes.
    ignores_merges: bool,
    /// Unless the file says otherwise, a sequence starts with the first token.
    adds_first: bool,
}

impl Rules {
    fn read(metadata: &Metadata) -> Result<Self> {
        let architecture = metadata.get::<&str>("general.architecture")?;
        let name = match metadata.get::<&str>("tokenizer.ggml.pre")? {
            // BitNet's published file names none, and has Llama 3's vocabulary.
            None | Some("default")
                if matches!(architecture, Some("bitnet-b1.58" | "bitnet-25")) =>
            {
                "llama-bpe"
            }
            Some(name) => name,
            None => bail!(
                Unsupported,
                "tokenizer.ggml.pre is missing, so the file does not say how to split words; \
                 a newer converter writes it"
            ),
        };
        let by = |pattern| Self { pattern, ..Self::default() };
        let whole_words = |pattern| Self { ignores_merges: true, adds_first: true, ..by(pattern) };
        Ok(match name {
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "falcon-h1" | "midm-2.0" | "lfm2" => {
                whole_words(LLAMA3)
            }
            "dbrx" | "smaug-bpe" => by(LLAMA3),
            "tekken" | "pixtral" => whole_words(TEKKEN),
            "qwen2" | "deepseek-r1-qwen" | "kormo" | "megrez" | "stablelm2" => by(QWEN2),
            "qwen35" => by(QWEN35),
            "gpt-4o" | "llama4" | "kanana2" => by(GPT4O),
            "gpt-2" | "phi-2" | "mpt" | "olmo" | "mellum" | "a.x-4.0" | "trillion"
            | "granite-docling" => by(GPT2),
            "smollm" | "starcoder" | "refact" | "command-r" | "exaone" | "minerva-7b" => {
                Self { splits_digits: true, ..by(GPT2) }
            }
            _ => bail!(Unsupported, "the pre-tokenizer {name:?} is not implemented"),
        })
    }

    fn pre_tokenizer(self) -> Result<PreTokenizer> {
        let pattern = SplitPattern::Regex(self.pattern.into());
        let words = Split::new(pattern, SplitDelimiterBehavior::Isolated, false).map_err(failed)?;
        Ok(if self.splits_digits {
            let digits = PreTokenizer::Digits(Digits::new(true));
            PreTokenizer::Sequence(Sequence::new(vec![digits, PreTokenizer::Split(words)]))
        } else {
            PreTokenizer::Split(words)
        })
    }
}

pub(super) struct Words {
    pipeline: tokenizers::Tokenizer,
    spelling: Spelling,
    /// Each run of plain text gets a space in front.
    pub adds_space: bool,
    /// A sequence starts with the first token.
    pub adds_first: bool,
}

impl Words {
    pub(super) fn spelling(metadata: &Metadata) -> Result<Spelling> {
        match metadata.get::<&str>("tokenizer.ggml.model")? {
            Some("gpt2") => Ok(Spelling::ByteLevel),
            Some("llama") => Ok(Spelling::SentencePiece),
            None | Some("none" | "no_vocab") => bail!(Unsupported, "the file has no tokenizer"),
            Some(name) => bail!(
                Unsupported,
                "the tokenizer {name:?} is not implemented; \"gpt2\" and \"llama\" are"
            ),
        }
    }

    pub(super) fn read(
        metadata: &Metadata,
        vocabulary: &Vocabulary,
        memory: Memory,
    ) -> Result<Self> {
        let spelling = Self::spelling(metadata)?;
        let (pipeline, adds_space, adds_first) = match spelling {
            Spelling::ByteLevel => {
                let rules = Rules::read(metadata)?;
                let mut config = byte_level(metadata, vocabulary, memory)?;
                config.ignore_merges = rules.ignores_merges;
                (pipeline(config, rules.pre_tokenizer()?)?, false, rules.adds_first)
            }
            Spelling::SentencePiece => {
                let config = sentence_piece(metadata, vocabulary, memory)?;
                let adds_space = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
                (pipeline(config, PreTokenizer::None)?, adds_space, true)
            }
        };
        let adds_first = metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_first);
        Ok(Self { pipeline, spelling, adds_space, adds_first })
    }

    /// Appends the tokens of a run of plain text.
    pub(super) fn encode(&self, text: &str, tokens: &mut Vec<u32>) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        let (options, mut encoded) = (EncodeOptions::no_specials(), Vec::new());
        let mut encode = |text| self.pipeline.encode_into(text, &options, &mut encoded);
        match self.spelling {
            Spelling::ByteLevel => encode(text),
            Spelling::SentencePiece => {
                let prefix = if self.adds_space { SPACE } else { "" };
                encode(&(prefix.to_owned() + &text.replace(' ', SPACE)))
            }
        }
        .map_err(failed)?;
        tokens.extend(encoded.into_iter().map(u32::from));
        Ok(())
    }
}

/// Makes the library fill the tables that it keeps behind locks.
pub(super) fn fill_cells() -> Result<()> {
    let mut config = BpeConfig::default();
    config.byte_level = true;
    config.vocab.extend([("a".into(), 0), ("a".repeat(64), 1)]);
    pipeline(config, PreTokenizer::None).map(drop)
}

fn pipeline(config: BpeConfig, pre_tokenizer: PreTokenizer) -> Result<tokenizers::Tokenizer> {
    if config.vocab.is_empty() {
        bail!(Format, "the vocabulary has no ordinary tokens");
    }
    Ok(tokenizers::Tokenizer::from_parts(
        AddedVocabulary::new(),
        Vec::new(),
        None,
        pre_tokenizer,
        Model::BPE(BPE::from_config(config).map_err(failed)?),
        PostProcessor::default(),
        None,
        BTreeMap::new(),
        None,
        None,
    ))
}

fn byte_level(metadata: &Metadata, vocabulary: &Vocabulary, memory: Memory) -> Result<BpeConfig> {
    let merges: &Strings = metadata.require("tokenizer.ggml.merges")?;
    check_room(vocabulary.len() + merges.len(), memory)?;
    let mut config = BpeConfig::default();
    config.byte_level = true;
    config.vocab = spellings(metadata, |token, text| {
        vocabulary.kind(token) == Kind::Normal
            && text.chars().all(|letter| byte_level_byte(letter).is_some())
    })?;
    config.merges.reserve_exact(merges.len());
    let mut joined = String::new();
    for (at, merge) in merges.iter().enumerate() {
        let Some((left, right)) = str::from_utf8(merge).ok().and_then(|text| text.split_once(' '))
        else {
            let merge = String::from_utf8_lossy(merge);
            bail!(Format, "merge {at} is {merge:?}, but must be two tokens with a space between");
        };
        joined.clear();
        joined.extend([left, right]);
        if [left, right, &joined].iter().all(|&text| config.vocab.contains_key(text)) {
            config.merges.push((left.into(), right.into()));
        }
    }
    Ok(config)
}

/// SentencePiece lists no merges. It joins whichever neighbours make the token with the best score.
fn sentence_piece(
    metadata: &Metadata,
    vocabulary: &Vocabulary,
    memory: Memory,
) -> Result<BpeConfig> {
    const SCORES: &str = "tokenizer.ggml.scores";

    let len = vocabulary.len();
    let scores = metadata.get::<Vec<f32>>(SCORES)?.unwrap_or_else(|| vec![0.0; len]);
    check_len(SCORES, scores.len(), len)?;
    check_room(len, memory)?;
    let is_text = |token| matches!(vocabulary.kind(token), Kind::Normal | Kind::UserDefined);
    let mut config = BpeConfig::default();
    config.vocab = spellings(metadata, |token, _| is_text(token))?;
    config.merges = merges_by_score(&config.vocab, &scores, memory)?;

    let bytes = spellings(metadata, |token, _| vocabulary.kind(token) == Kind::Byte)?;
    config.byte_fallback = !bytes.is_empty();
    config.vocab.extend(bytes);
    if !config.byte_fallback {
        let unknown = named_token(metadata, "unknown", len)?.unwrap_or(0);
        let text = String::from_utf8_lossy(vocabulary.bytes(unknown)).into_owned();
        config.vocab.insert(text.clone(), unknown);
        config.unk_token = Some(text);
    }
    Ok(config)
}

fn merges_by_score(vocab: &Vocab, scores: &[f32], memory: Memory) -> Result<Merges> {
    /// Trying every cut takes the square of a token's length. SentencePiece makes none this long.
    const MAX_TOKEN_BYTES: usize = 2048;

    let mut tokens = Vec::from_iter(vocab.iter().map(|(text, &token)| (text.as_str(), token)));
    tokens.retain(|(text, _)| text.len() <= MAX_TOKEN_BYTES);
    // Runs of spaces share a score. Among equals the leftmost pair is joined, so the run that has
    // begun to grow goes on growing: the longer token comes first.
    tokens.sort_unstable_by(|&(a, i), &(b, j)| {
        let by_score = scores[j as usize].total_cmp(&scores[i as usize]);
        by_score.then((Reverse(a.len()), i).cmp(&(Reverse(b.len()), j)))
    });
    let (mut merges, mut entries) = (Merges::new(), vocab.len());
    for (text, _) in tokens {
        for (cut, _) in text.char_indices().rev() {
            let (left, right) = text.split_at(cut);
            if vocab.contains_key(left) && vocab.contains_key(right) {
                merges.push((left.into(), right.into()));
                entries += 1 + text.len() / ENTRY_BYTES;
            }
        }
        check_room(entries, memory)?;
    }
    Ok(merges)
}

/// The tokens that are `wanted`, by their spelling in the file.
fn spellings(metadata: &Metadata, wanted: impl Fn(u32, &str) -> bool) -> Result<Vocab> {
    let tokens: &Strings = metadata.require("tokenizer.ggml.tokens")?;
    let entry = |(token, bytes)| {
        let text = str::from_utf8(bytes).ok().filter(|text| !text.is_empty())?;
        wanted(token, text).then(|| (text.to_owned(), token))
    };
    Ok(Vec::from_iter((0..).zip(tokens.iter()).filter_map(entry)).into_iter().collect())
}

fn check_room(entries: usize, memory: Memory) -> Result<()> {
    memory.check(entries.saturating_mul(ENTRY_BYTES), "the tokenizer")
}

fn failed(error: tokenizers::Error) -> Error {
    Error::new(ErrorKind::Format, format!("the tokenizer is not usable: {error}"))
}
