from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RegisterRequest(_message.Message):
    __slots__ = ("version", "endpoint", "resource_name")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    RESOURCE_NAME_FIELD_NUMBER: _ClassVar[int]
    version: str
    endpoint: str
    resource_name: str
    def __init__(self, version: _Optional[str] = ..., endpoint: _Optional[str] = ..., resource_name: _Optional[str] = ...) -> None: ...

class ListAndWatchResponse(_message.Message):
    __slots__ = ("devices",)
    class Device(_message.Message):
        __slots__ = ("id", "health")
        ID_FIELD_NUMBER: _ClassVar[int]
        HEALTH_FIELD_NUMBER: _ClassVar[int]
        id: str
        health: str
        def __init__(self, id: _Optional[str] = ..., health: _Optional[str] = ...) -> None: ...
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[ListAndWatchResponse.Device]
    def __init__(self, devices: _Optional[_Iterable[_Union[ListAndWatchResponse.Device, _Mapping]]] = ...) -> None: ...

class AllocateRequest(_message.Message):
    __slots__ = ("container_requests",)
    class Container(_message.Message):
        __slots__ = ("devices_ids",)
        DEVICES_IDS_FIELD_NUMBER: _ClassVar[int]
        devices_ids: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, devices_ids: _Optional[_Iterable[str]] = ...) -> None: ...
    CONTAINER_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    container_requests: _containers.RepeatedCompositeFieldContainer[AllocateRequest.Container]
    def __init__(self, container_requests: _Optional[_Iterable[_Union[AllocateRequest.Container, _Mapping]]] = ...) -> None: ...

class AllocateResponse(_message.Message):
    __slots__ = ("container_responses",)
    class Container(_message.Message):
        __slots__ = ("envs",)
        class EnvsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        ENVS_FIELD_NUMBER: _ClassVar[int]
        envs: _containers.ScalarMap[str, str]
        def __init__(self, envs: _Optional[_Mapping[str, str]] = ...) -> None: ...
    CONTAINER_RESPONSES_FIELD_NUMBER: _ClassVar[int]
    container_responses: _containers.RepeatedCompositeFieldContainer[AllocateResponse.Container]
    def __init__(self, container_responses: _Optional[_Iterable[_Union[AllocateResponse.Container, _Mapping]]] = ...) -> None: ...
