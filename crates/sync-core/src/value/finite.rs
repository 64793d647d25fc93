//! Detects NaN and infinity, which `serde_json` would silently serialize as null.

use serde::Serialize;
use serde::ser::{self, Serializer};

use super::ValueError;

pub(super) fn check<T: Serialize + ?Sized>(value: &T) -> Result<(), ValueError> {
    value.serialize(Finder)
}

impl ser::Error for ValueError {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        Self::Json(ser::Error::custom(message))
    }
}

#[derive(Clone, Copy)]
struct Finder;

type Name = &'static str;
type Checked<T = ()> = Result<T, ValueError>;

macro_rules! pass {
    ($output:ty = $result:expr; $($method:ident($($argument:ty),*)),*) => {$(
        fn $method(self $(, _: $argument)*) -> Checked<$output> {
            Ok($result)
        }
    )*};
}

macro_rules! descend {
    ($receiver:ty; $($method:ident($($argument:ty),*)),*) => {$(
        fn $method<T: Serialize + ?Sized>(self: $receiver, $(_: $argument,)* value: &T) -> Checked {
            check(value)
        }
    )*};
}

impl Serializer for Finder {
    type Ok = ();
    type Error = ValueError;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    fn serialize_f32(self, number: f32) -> Checked {
        self.serialize_f64(number.into())
    }

    fn serialize_f64(self, number: f64) -> Checked {
        if number.is_finite() { Ok(()) } else { Err(ValueError::NotFinite) }
    }

    pass!(() = ();
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64),
        serialize_i128(i128), serialize_u128(u128), serialize_bool(bool), serialize_char(char),
        serialize_str(&str), serialize_bytes(&[u8]), serialize_none(), serialize_unit(),
        serialize_unit_struct(Name), serialize_unit_variant(Name, u32, Name));
    pass!(Self = Finder;
        serialize_seq(Option<usize>), serialize_tuple(usize), serialize_map(Option<usize>),
        serialize_tuple_struct(Name, usize), serialize_tuple_variant(Name, u32, Name, usize),
        serialize_struct(Name, usize), serialize_struct_variant(Name, u32, Name, usize));
    descend!(Self;
        serialize_some(), serialize_newtype_struct(Name), serialize_newtype_variant(Name, u32, Name));
}

macro_rules! compound {
    ($($trait:ident { $($methods:tt)* })*) => {$(
        impl ser::$trait for Finder {
            type Ok = ();
            type Error = ValueError;

            descend!(&mut Self; $($methods)*);
            pass!(() = (); end());
        }
    )*};
}

compound! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeStruct { serialize_field(Name) }
    SerializeStructVariant { serialize_field(Name) }
}
