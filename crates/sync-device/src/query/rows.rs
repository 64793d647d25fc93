//! From serde to SQL's parameters, and from SQL's rows back to serde.

use rusqlite::types::Value;
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Error as _, IntoDeserializer, Visitor};
use serde::{Serialize, forward_to_deserialize_any};
use serde_json::Value as Json;

use crate::{Error, Result};

/// The result of a query.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Table {
    /// The names of its columns.
    pub columns: Vec<String>,
    /// Its rows.
    pub rows: Vec<Vec<Value>>,
}

impl Table {
    pub(crate) fn decode<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let rows = self.rows.iter().zip(1..).map(|(cells, number)| {
            T::deserialize(Row(&self.columns, cells)).map_err(|error| {
                Error::Sql(format!("row {number} does not match its type: {error}"))
            })
        });
        rows.collect()
    }
}

pub(crate) fn parameters(parameters: impl Serialize) -> Result<Vec<Value>> {
    let values = match sync_core::Value::encode(&parameters)?.decode()? {
        Json::Null => Vec::new(),
        Json::Array(values) => values,
        one => vec![one],
    };
    let convert = |value| match value {
        Json::Null => Value::Null,
        Json::Bool(flag) => flag.into(),
        Json::Number(number) => {
            number.as_i64().map_or_else(|| number.as_f64().into(), Value::Integer)
        }
        Json::String(text) => text.into(),
        nested => nested.to_string().into(),
    };
    Ok(values.into_iter().map(convert).collect())
}

type Read<T> = serde_json::Result<T>;

/// Implements each method by delegating to `$inner`, an expression built from `$this`.
macro_rules! delegate {
    ($this:ident => $inner:expr; $($method:ident($($argument:ident: $type:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>($this, $($argument: $type,)* visitor: V) -> Read<V::Value> {
            $inner.$method($($argument,)* visitor)
        }
    )*};
}

type Name = &'static str;
type Names = &'static [Name];

#[derive(Clone, Copy)]
struct Cell<'a>(&'a Value);

impl Cell<'_> {
    /// Parses an array or an object, which SQL returns as JSON text.
    fn nested(self) -> Read<Json> {
        match self.0 {
            Value::Text(text) => Ok(serde_json::from_str(text)
                .ok()
                .filter(|it: &Json| it.is_array() || it.is_object())
                .unwrap_or_else(|| text.as_str().into())),
            _ => serde::Deserialize::deserialize(self),
        }
    }
}

impl<'de> IntoDeserializer<'de, serde_json::Error> for Cell<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Cell<'_> {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
        match self.0 {
            Value::Null => visitor.visit_unit(),
            Value::Integer(number) => visitor.visit_i64(*number),
            Value::Real(number) => visitor.visit_f64(*number),
            Value::Text(text) => visitor.visit_str(text),
            Value::Blob(bytes) => visitor.visit_bytes(bytes),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
        if let Value::Integer(number @ (0 | 1)) = self.0 {
            visitor.visit_bool(*number == 1)
        } else {
            self.deserialize_any(visitor)
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
        if *self.0 == Value::Null { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: Name, visitor: V) -> Read<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    delegate!(self => self.nested()?;
        deserialize_seq() deserialize_map() deserialize_tuple(length: usize)
        deserialize_tuple_struct(name: Name, length: usize) deserialize_struct(name: Name, fields: Names)
        deserialize_enum(name: Name, variants: Names));

    forward_to_deserialize_any! {
        i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct identifier ignored_any
    }
}

#[derive(Clone, Copy)]
struct Row<'a>(&'a [String], &'a [Value]);

impl<'a> Row<'a> {
    fn only(self) -> Read<Cell<'a>> {
        match self.1 {
            [only] => Ok(Cell(only)),
            cells => Err(serde_json::Error::custom(format!(
                "it has {} columns, and the type takes one",
                cells.len()
            ))),
        }
    }
}

impl<'de> Deserializer<'de> for Row<'_> {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
        MapDeserializer::new(self.0.iter().map(String::as_str).zip(self.1.iter().map(Cell)))
            .deserialize_any(visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Read<V::Value> {
        SeqDeserializer::new(self.1.iter().map(Cell)).deserialize_any(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: Name,
        length: usize,
        visitor: V,
    ) -> Read<V::Value> {
        self.deserialize_tuple(length, visitor)
    }

    delegate!(self => self.only()?;
        deserialize_bool() deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_u8()
        deserialize_u16() deserialize_u32() deserialize_u64() deserialize_f32() deserialize_f64() deserialize_char()
        deserialize_str() deserialize_string() deserialize_bytes() deserialize_byte_buf() deserialize_option()
        deserialize_seq() deserialize_newtype_struct(name: Name) deserialize_enum(name: Name, variants: Names));

    forward_to_deserialize_any! { unit unit_struct map struct identifier ignored_any }
}
