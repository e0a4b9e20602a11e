//! The numbers that describe a network, which a file keeps under its architecture's name.

use crate::error::{Result, bail, ensure};
use crate::formats::gguf::{Metadata, Setting};

/// No size in a real model comes near this, and products of a few such sizes cannot overflow.
const MAX_SIZE: usize = 1 << 20;

/// Settings that would change the results, each with the value at which it does not.
const UNSUPPORTED: [(&str, f32); 9] = [
    ("expert_count", 0.0),
    ("attention.max_alibi_bias", 0.0),
    ("attention.clamp_kqv", 0.0),
    ("attention.temperature_scale", 0.0),
    ("attn_logit_softcapping", 0.0),
    ("rope.scaling.alpha", 0.0),
    ("logit_scale", 1.0),
    ("residual_scale", 1.0),
    ("embedding_scale", 1.0),
];

#[derive(Clone, Copy)]
pub(super) struct Settings<'a> {
    metadata: &'a Metadata,
    pub architecture: &'a str,
}

impl<'a> Settings<'a> {
    pub(super) fn new(metadata: &'a Metadata) -> Result<Self> {
        if let Some(kind @ ("adapter" | "mmproj" | "imatrix")) = metadata.get("general.type")? {
            bail!(Unsupported, "general.type is {kind:?}, so the file is not a model of its own");
        }
        Ok(Self { metadata, architecture: metadata.require("general.architecture")? })
    }

    /// Refuses what would make the model print nonsense if it were ignored.
    pub(super) fn check_supported(self) -> Result<()> {
        if let Some(key) = self.metadata.keys().find(|key| key.starts_with("prism.hadamard")) {
            bail!(Unsupported, "the file has {key}, but rotated weights are not supported");
        }
        for (name, neutral) in UNSUPPORTED {
            let (value, key) = (self.get(name)?.unwrap_or(neutral), self.key(name));
            ensure!(value == neutral, Unsupported, "{key} is {value}, but must be {neutral}");
        }
        let (is_causal, key) = (self.get("attention.causal")?, self.key("attention.causal"));
        ensure!(is_causal != Some(false), Unsupported, "{key} is false, but must be true");
        Ok(())
    }

    pub(super) fn key(self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    pub(super) fn get<T: Setting<'a>>(self, name: &str) -> Result<Option<T>> {
        self.metadata.get(&self.key(name))
    }

    pub(super) fn require<T: Setting<'a>>(self, name: &str) -> Result<T> {
        self.metadata.require(&self.key(name))
    }

    /// A count of layers, heads or channels.
    pub(super) fn size(self, name: &str, default: Option<usize>) -> Result<usize> {
        let size = match default {
            Some(default) => self.get(name)?.unwrap_or(default),
            None => self.require(name)?,
        };
        let key = self.key(name);
        ensure!(
            (1..=MAX_SIZE).contains(&size),
            Format,
            "{key} is {size}, but must be from 1 to {MAX_SIZE}"
        );
        Ok(size)
    }

    /// A factor. Files also say with 0 that they have none.
    pub(super) fn factor(self, name: &str) -> Result<Option<f32>> {
        let (factor, key) = (self.get(name)?.unwrap_or(0.0), self.key(name));
        ensure!(factor >= 0.0, Format, "{key} is {factor}, but must not be negative");
        Ok((factor > 0.0).then_some(factor))
    }

    /// Which `layers` are windowed or recurrent, and so lack full attention. The setting `list` has a flag
    /// for each. Without it, every n-th layer has full attention, where the setting `period` is n.
    pub(super) fn pattern(
        self,
        layers: usize,
        list: &str,
        (period, default): (&str, usize),
    ) -> Result<Vec<bool>> {
        match self.get::<Vec<i64>>(list) {
            Ok(Some(flags)) => {
                let (key, len) = (self.key(list), flags.len());
                ensure!(
                    len >= layers,
                    Format,
                    "{key} has {len} entries, but there are {layers} layers"
                );
                Ok(flags.iter().map(|&flag| flag != 0).collect())
            }
            Err(error) if list != period => Err(error),
            _ => {
                let period = self.get(period)?.unwrap_or(default);
                Ok((1..=layers).map(|layer| !layer.is_multiple_of(period)).collect())
            }
        }
    }
}

/// The sizes that every architecture has.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    pub vocabulary: usize,
    pub trained_context: usize,
    pub layers: usize,
    /// The channels of a token between layers, and within a feed-forward block.
    pub width: usize,
    pub hidden: usize,
    pub query_heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    pub epsilon: f32,
}

impl Sizes {
    /// The `vocabulary` is the number of rows in the embedding.
    pub(super) fn new(settings: Settings, vocabulary: usize) -> Result<Self> {
        let width = settings.size("embedding_length", None)?;
        let query_heads = settings.size("attention.head_count", None)?;
        let key_heads = settings.size("attention.head_count_kv", Some(query_heads))?;
        ensure!(
            query_heads.is_multiple_of(key_heads),
            Format,
            "there are {query_heads} heads of queries, but that must be a multiple of the {key_heads} heads of keys"
        );
        let head_width = settings.size("attention.key_length", Some(width / query_heads))?;
        let value_width = settings.size("attention.value_length", Some(head_width))?;
        ensure!(
            value_width == head_width,
            Unsupported,
            "a head of values has {value_width} channels, but must have the {head_width} of a head of keys"
        );
        // The last blocks may serve only to guess further tokens ahead.
        let blocks = settings.size("block_count", None)?;
        let guessing: usize = settings.get("nextn_predict_layers")?.unwrap_or(0);
        ensure!(guessing < blocks, Format, "all {blocks} blocks are for guessing tokens ahead");
        let (epsilon, trained_context) = (
            settings.require("attention.layer_norm_rms_epsilon")?,
            settings.require("context_length")?,
        );
        ensure!(
            epsilon >= 0.0,
            Format,
            "the norms' epsilon is {epsilon}, but must not be negative"
        );
        ensure!(trained_context > 0, Format, "the context length is 0, but must be positive");
        Ok(Self {
            vocabulary,
            trained_context,
            layers: blocks - guessing,
            width,
            hidden: settings.size("feed_forward_length", None)?,
            query_heads,
            key_heads,
            head_width,
            epsilon,
        })
    }
}
