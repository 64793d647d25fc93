//! The canonical form of numbers. A number is rejected if storing it would change its integer part.

use std::cmp::Ordering;
use std::fmt;

use super::ValueError;

/// From this magnitude on, doubles do not represent every integer.
const FIRST_INEXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
/// The maximum number of characters of a number that an error quotes.
const QUOTED_CHARS: usize = 40;

/// A JSON number. A whole number that fits in 64 bits is an integer, however it was written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Number {
    Integer(i128),
    Double(f64),
}

impl Number {
    pub fn integer(integer: i128) -> Option<Self> {
        (i64::MIN.into()..=u64::MAX.into()).contains(&integer).then_some(Self::Integer(integer))
    }

    pub fn parse(json: &str) -> Option<Self> {
        if let Some(exact) = json.parse().ok().filter(|_| json != "-0").and_then(Self::integer) {
            return Some(exact);
        }
        let double = json.parse::<f64>().ok().filter(|double| double.is_finite())?;
        // Negative zero stays a double, or its sign would be lost.
        let whole = double.fract() == 0.0 && double.to_bits() != (-0.0f64).to_bits();
        Some(whole.then(|| Self::integer(double as i128)).flatten().unwrap_or(Self::Double(double)))
    }

    /// Parses a number from external input. A fraction is rounded to the nearest double, but the
    /// integer part must round-trip with the same digits.
    pub(super) fn parse_exact(json: &str) -> Result<Self, ValueError> {
        let number = Self::parse(json).ok_or(ValueError::NotFinite)?;
        let is_exact = match number {
            Self::Integer(integer) => {
                (integer as f64).abs() < FIRST_INEXACT || json.parse() == Ok(integer)
            }
            Self::Double(double) => double.abs() < FIRST_INEXACT,
        };
        if is_exact {
            return Ok(number);
        }
        let (integer_part, has_fraction) = split_integer_part(json);
        let whole = integer_part.parse().ok().and_then(Self::integer).filter(|_| !has_fraction);
        match whole {
            Some(integer) => Ok(integer),
            None if split_integer_part(&number.to_string()).0 == integer_part => Ok(number),
            None => Err(ValueError::InexactNumber {
                written: json.chars().take(QUOTED_CHARS).collect(),
                rounded: number.to_string(),
            }),
        }
    }

    /// Compares exactly, even an integer with the double that it would round to.
    pub fn compare(self, other: Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => Some(a.cmp(&b)),
            (Self::Double(a), Self::Double(b)) => a.partial_cmp(&b),
            (Self::Integer(a), Self::Double(b)) => {
                Some(a.cmp(&(b as i128)).then(0.0.partial_cmp(&b.fract())?))
            }
            (Self::Double(_), Self::Integer(_)) => other.compare(self).map(Ordering::reverse),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Integer(integer) => write!(f, "{integer}"),
            Self::Double(0.0) => f.write_str("-0.0"),
            Self::Double(double) if (1e-5..1e16).contains(&double.abs()) => write!(f, "{double}"),
            Self::Double(double) => write!(f, "{double:e}"),
        }
    }
}

/// Returns the sign and the digits before the decimal point of `json`, and whether any nonzero
/// digit follows them. `json` must be a finite number of magnitude 1 or more.
fn split_integer_part(json: &str) -> (String, bool) {
    let (sign, magnitude) = json.split_at(usize::from(json.starts_with('-')));
    let (mantissa, exponent) = magnitude.split_once(['e', 'E']).unwrap_or((magnitude, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [whole, fraction].concat();
    let significant = digits.trim_start_matches('0');
    // The number is finite, so at most 309 significant digits precede the point.
    let digit_count = (whole.len().saturating_add_signed(exponent.parse().unwrap_or(0)))
        .saturating_sub(digits.len() - significant.len())
        .min(f64::MAX_10_EXP as usize + 1);
    let (integer, rest) = significant.split_at(digit_count.min(significant.len()));
    (format!("{sign}{integer:0<digit_count$}"), rest.bytes().any(|digit| digit != b'0'))
}
