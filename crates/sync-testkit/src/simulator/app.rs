//! The simulated app's views, rules and policies, each defined once for the engine and once for the model.

use serde_json::{Value as Json, json};
use sync_core::{
    FieldConflict, Host, Policy, Problem, Proposal, Rule, Rules, TypeRules, Value, View, field, id,
};
use sync_device::Rivals;

use super::Result;

pub const SPACES: [&str; 2] = ["s", "z"];
pub const IDS: [&str; 3] = ["x", "y", "w"];
pub const PROJECTS: [&str; 2] = ["red", "blue"];
pub const VIEWS: usize = 6;

pub fn view(number: usize) -> View {
    match number {
        0 => View::all(),
        1 => View::of("t"),
        2 => View::of("t").filter(field("a").exists()),
        3 => View::of("t").filter(field("project").eq("red")),
        4 => View::all().filter(!field("b").exists()),
        _ => View::of("t").filter(id().one_of(["x", "y"])),
    }
}

pub fn is_inside(view: usize, record_type: &str, id: &str, fields: &Json) -> bool {
    match view {
        0 => true,
        1 => record_type == "t",
        2 => record_type == "t" && !fields["a"].is_null(),
        3 => record_type == "t" && fields["project"] == "red",
        4 => fields["b"].is_null(),
        _ => record_type == "t" && ["x", "y"].contains(&id),
    }
}

/// A `t` record with a project is restricted to that project's members. No user can read memberships.
pub fn rules() -> Result<Rules> {
    let lookup =
        json!({"type": "member", "field": "project", "where": {"user": {"$claim": "sub"}}});
    let of_t = json!({"$or": [{"project": {"$exists": false}}, {"project": {"$in": {"$lookup": lookup}}}]});
    let rule = |json: &Json| Result::Ok(Rule::new(Value::encode(json)?)?);
    let both = |read| Result::Ok(TypeRules { read: rule(read)?, write: rule(&json!(true))? });
    Ok([("t".parse()?, both(&of_t)?), ("named".parse()?, both(&json!(true))?)].into())
}

pub struct Policies;

impl Host for Policies {
    fn policy(&self, contest: &FieldConflict) -> Policy {
        match contest.field.as_str() {
            "client_wins" => Policy::ClientWins,
            "server_wins" => Policy::ServerWins,
            "reject" => Policy::Reject,
            _ => Policy::Preserve,
        }
    }

    fn validate(&self, proposal: &Proposal) -> Vec<Problem> {
        let b = proposal.after.and_then(|fields| fields.get("b")?.as_integer());
        let problem = Problem { code: "unlucky".into(), field: None, message: String::new() };
        Vec::from_iter(b.is_some_and(|b| b % 7 == 0).then_some(problem))
    }
}

/// Merges two values into an object that contains both, so the model can trace them.
pub fn merge(rivals: &Rivals) -> Option<Value> {
    Value::encode(&json!({"mine": rivals.mine?, "theirs": rivals.theirs?})).ok()
}
