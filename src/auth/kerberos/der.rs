//! The forms of DER that Kerberos uses: sequences whose fields have explicit, numbered tags.

use x509_parser::asn1_rs::{Any, Class, FromDer, Header, Length, Tag, ToDer};
use x509_parser::time::ASN1Time;

/// One encoded value. Each method returns `None` if the value is of another type.
#[derive(Clone, Copy)]
pub struct Value<'a>(pub &'a [u8]);

impl<'a> Value<'a> {
    fn contents(self, class: Class, tag: Tag) -> Option<&'a [u8]> {
        let (_, any) = Any::from_der(self.0).ok()?;
        (any.class() == class && any.tag() == tag).then_some(any.data)
    }

    pub fn application(self, number: u32) -> Option<Self> {
        self.contents(Class::Application, Tag(number)).map(Self)
    }

    pub fn items(self) -> Option<impl Iterator<Item = Self>> {
        let mut rest = self.contents(Class::Universal, Tag::Sequence)?;
        Some(std::iter::from_fn(move || {
            let (after, _) = Any::from_der(rest).ok()?;
            rest.split_off(..rest.len() - after.len()).map(Self)
        }))
    }

    pub fn field(self, number: u32) -> Option<Self> {
        self.items()?.find_map(|item| item.contents(Class::ContextSpecific, Tag(number))).map(Self)
    }

    /// The low 32 bits, since some clients write unsigned numbers as negative ones.
    pub fn number(self) -> Option<u32> {
        let digits = self.contents(Class::Universal, Tag::Integer).filter(|all| all.len() <= 5)?;
        let sign = if *digits.first()? < 0x80 { 0 } else { u32::MAX };
        Some(digits.iter().fold(sign, |high, digit| high << 8 | u32::from(*digit)))
    }

    pub fn bytes(self) -> Option<&'a [u8]> {
        self.contents(Class::Universal, Tag::OctetString)
    }

    pub fn text(self) -> Option<&'a str> {
        str::from_utf8(self.contents(Class::Universal, Tag::GeneralString)?).ok()
    }

    /// Flag 0 is the highest bit.
    pub fn flags(self) -> Option<u32> {
        let bits = self.contents(Class::Universal, Tag::BitString)?.get(1..)?;
        Some(u32::from_be_bytes(*bits.first_chunk()?))
    }

    pub fn unix_ms(self) -> Option<u64> {
        let text = self.contents(Class::Universal, Tag::GeneralizedTime)?;
        let [digits @ .., b'Z'] = text else { return None };
        if digits.len() != 14 || !digits.iter().all(u8::is_ascii_digit) {
            return None;
        }
        Some(u64::try_from(ASN1Time::from_der(self.0).ok()?.1.timestamp()).ok()? * 1000)
    }
}

pub fn encode(class: Class, tag: Tag, contents: &[u8]) -> Vec<u8> {
    let is_constructed = class != Class::Universal || tag == Tag::Sequence;
    let header = Header::new(class, is_constructed, tag, Length::Definite(contents.len()));
    let any = Any::new(header, contents);
    any.to_der_vec().expect("writing to memory cannot fail")
}

pub fn application(number: u32, contents: &[u8]) -> Vec<u8> {
    encode(Class::Application, Tag(number), contents)
}

pub fn sequence(fields: &[(u32, &[u8])]) -> Vec<u8> {
    let tagged =
        |(number, value): &(u32, &[u8])| encode(Class::ContextSpecific, Tag(*number), value);
    encode(Class::Universal, Tag::Sequence, &Vec::from_iter(fields.iter().flat_map(tagged)))
}

pub fn number(number: u32) -> Vec<u8> {
    number.to_der_vec().expect("writing to memory cannot fail")
}

pub fn bytes(bytes: &[u8]) -> Vec<u8> {
    encode(Class::Universal, Tag::OctetString, bytes)
}
