"""Builds Caffe2 nets with Python's protobuf, from a description of their messages."""

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# For each message, its fields in the order of their numbers. A star marks one that repeats.
MESSAGES = {
    "DeviceOption": "device_type:int32 device_id:int32",
    "Argument": "name:string f:float i:int64 s:bytes floats:*float ints:*int64 strings:*bytes"
    " n:NetDef",
    "OperatorDef": "input:*string output:*string name:string type:string arg:*Argument"
    " device_option:DeviceOption engine:string control_input:*string is_gradient_op:bool",
    "NetDef": "name:string op:*OperatorDef type:string num_workers:int32"
    " device_option:DeviceOption arg:*Argument external_input:*string external_output:*string",
}


def net_class():
    file = descriptor_pb2.FileDescriptorProto(name="caffe2.proto", package="caffe2")
    for message, fields in MESSAGES.items():
        described = file.message_type.add(name=message)
        for number, field in enumerate(fields.split(), 1):
            name, kind = field.split(":")
            label = "LABEL_REPEATED" if kind.startswith("*") else "LABEL_OPTIONAL"
            kind = kind.lstrip("*")
            of = {"type_name": kind} if kind in MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            described.field.add(name=name, number=number, label=label, **of)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("caffe2.NetDef"))


NetDef = net_class()


def argument(name, value):
    if isinstance(value, list):
        kinds = {float: "floats", bytes: "strings"}
        return {"name": name, kinds.get(type(value[0]) if value else int, "ints"): value}
    if isinstance(value, str):
        return {"name": name, "s": value.encode()}
    return {"name": name, "f" if isinstance(value, float) else "i": value}


def op(kind, inputs, outputs, engine=None, **arguments):
    """`inputs` and `outputs` are names with spaces between them."""
    arguments = [argument(*item) for item in arguments.items()]
    blobs = {"input": inputs.split(), "output": outputs.split()}
    return {"type": kind, "arg": arguments, "engine": engine, **blobs}


def fill(name, array):
    array = np.asarray(array, np.float32)
    return op("GivenTensorFill", "", name, shape=list(array.shape), values=array.ravel().tolist())


def net(*ops, inputs="", outputs=""):
    """The bytes of a binary net."""
    message = NetDef(op=ops, external_input=inputs.split(), external_output=outputs.split())
    return message.SerializeToString()
