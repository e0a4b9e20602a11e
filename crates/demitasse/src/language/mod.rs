//! Language models in GGUF files: their graphs, and sessions that feed them tokens.

mod architectures;
mod attention;
mod builder;
mod model;
mod projection;
mod rotation;
mod session;
mod settings;
#[cfg(feature = "text")]
mod text;

pub use self::model::LanguageModel;
pub use self::session::{Logits, Session};
#[cfg(feature = "text")]
pub use self::text::{Finish, GenerateOptions, Generation, Message, Tokenizer};
