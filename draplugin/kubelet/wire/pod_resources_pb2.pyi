from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class NoFields(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AllocatableResourcesResponse(_message.Message):
    __slots__ = ("devices",)
    class Devices(_message.Message):
        __slots__ = ("resource_name",)
        RESOURCE_NAME_FIELD_NUMBER: _ClassVar[int]
        resource_name: str
        def __init__(self, resource_name: _Optional[str] = ...) -> None: ...
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[AllocatableResourcesResponse.Devices]
    def __init__(self, devices: _Optional[_Iterable[_Union[AllocatableResourcesResponse.Devices, _Mapping]]] = ...) -> None: ...
