"""The part that each field plays in an envelope, going by its name. The language tables add names of their own."""

from functools import lru_cache

from spanwatch.content.languages.tables import tables_for

_ROLES = {
    word: role
    for role, words in {
        "payload": "result results output outputs response data content contents structuredcontent text value body "
        "items hits matches documents docs rows records entries stdout markdown html pagecontent rawcontent chunks "
        "list datalist resultlist payload",
        "header": "header head baseresp responseheader responsestatus meta",
        "error": "error errors err errormessage exception",
        "bad": "iserror failed timedout",
        "good": "ok success succeeded successful issuccess",
        "status": "status state phase jobstatus taskstatus statuscode httpstatus",
        "exit": "exitcode returncode exitstatus",
        "done": "done ready finished completed complete",
        "running": "running isrunning stillrunning",
        "cut": "truncated istruncated outputtruncated",
        "count": "count total totalcount totalresults totalhits numresults resultcount rowcount numfound nbhits "
        "totalelements totalrecords totalrows",
        "code": "code ret retcode resultcode respcode rspcode responsecode infocode subcode",
        "error code": "errcode errorcode errno errorno",
        "message": "message msg detail errmsg errormsg retmsg resultmsg respmsg rspmsg returnmsg statusmsg submsg "
        "statusmessage errordescription",
        "gloss": "info desc description note notice warning",  # a message beside a code, and otherwise data
        "remark": "reason details stderr warnings hint",
        "echo": "url query q keyword keywords type id jobid taskid tool title source page pages perpage pagesize "
        "pagenum pageno totalpages limit offset topk next cursor nextcursor nextpagetoken hasmore hasnext "
        "metadata annotations "
        "mimetype contenttype columns maxscore relation shards object jsonrpc",
        "noise": "pid ts time timestamp now took requestid reqid traceid spanid correlationid callid toolcallid "
        "tooluseid chunkid executionid invocationid nonce etag startedat finishedat endedat completedat checkedat "
        "fetchedat retrievedat generatedat starttime endtime logid rid xrequestid errorid",
    }.items()
    for word in words.split()
}
_TIMINGS = ("duration", "elapsed", "latency", "uptime", "walltime", "executiontime", "responsetime", "took", "timems")
_LONGEST = 40


@lru_cache(maxsize=4096)
def _role(key: str) -> str:
    word = plain(key)
    if word in _ROLES:
        return _ROLES[word]
    if word.startswith(_TIMINGS):
        return "noise"
    if word.endswith("response"):
        return "payload"
    tables = tables_for(word)
    return tables.roles.get(tables.spell(word), "")


def role_of(key: str) -> str:
    """The empty text for a field that is data, and no part of an envelope."""
    return _role(key) if len(key) < _LONGEST else ""


def plain(word: str) -> str:
    return word[:_LONGEST].lower().replace("_", "").replace("-", "").replace(" ", "")
