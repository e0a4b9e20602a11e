//! The messages of `caffe2.proto`, with only the fields that the importer reads.

use bytes::Bytes;
use prost::Message;

use crate::formats::size::Schema;

#[derive(Clone, PartialEq, Message)]
pub(in crate::formats) struct NetDef {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub op: Vec<OperatorDef>,
    #[prost(string, repeated, tag = "7")]
    pub external_input: Vec<String>,
    #[prost(string, repeated, tag = "8")]
    pub external_output: Vec<String>,
}

impl NetDef {
    /// Operators, and their arguments.
    pub(super) const SCHEMA: Schema = Schema(&[(2, Schema(&[(5, Schema::LEAF)]))]);
}

#[derive(Clone, PartialEq, Message)]
pub(in crate::formats) struct OperatorDef {
    #[prost(string, repeated, tag = "1")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub output: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub kind: String,
    #[prost(message, repeated, tag = "5")]
    pub arg: Vec<Argument>,
    /// Names with commas between them, in the order of preference.
    #[prost(bytes = "bytes", tag = "7")]
    pub engine: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub(in crate::formats) struct Argument {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, optional, tag = "2")]
    pub f: Option<f32>,
    #[prost(int64, optional, tag = "3")]
    pub i: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = "4")]
    pub s: Option<Bytes>,
    #[prost(float, repeated, tag = "5")]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, tag = "6")]
    pub ints: Vec<i64>,
    #[prost(bytes = "bytes", repeated, tag = "7")]
    pub strings: Vec<Bytes>,
}
