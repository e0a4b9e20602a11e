//! GGUF language models.

mod arguments;
mod model;
mod session;
mod tokenizer;

pub(crate) use self::model::LanguageModel;
pub(crate) use self::session::{Generation, Session};
pub(crate) use self::tokenizer::Tokenizer;
