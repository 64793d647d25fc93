//! JSON Schemas for the protocol types that cannot derive `JsonSchema`.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use crate::{
    CandidateId, DeviceId, FieldName, Fields, Filter, MAX_ID_CHARS, MutationId, RecordId,
    RecordType, SpaceId, Tag, UserId, Value,
};

macro_rules! schemas {
    ($($($type:ty),+ => $schema:expr;)*) => {$($(
        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn inline_schema() -> bool {
                true
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                $schema
            }
        }
    )+)*};
}

schemas! {
    DeviceId, FieldName, MutationId, RecordId, RecordType, SpaceId, UserId =>
        json_schema!({"type": "string", "minLength": 1, "maxLength": MAX_ID_CHARS});
    CandidateId, Tag => json_schema!({"type": "string"});
    Fields, Filter => json_schema!({"type": "object"});
    Value => json_schema!({});
}
