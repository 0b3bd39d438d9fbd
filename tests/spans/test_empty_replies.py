"""What vector stores and search APIs return when they find nothing."""

import pytest

from spanwatch.content.results.reduction import reduce_result

NOTHING = {
    # As their Python clients print them.
    "qdrant": "QueryResponse(points=[])",
    "qdrant as text": "points=[] error=None",
    "qdrant as json": {"points": [], "error": None},
    "qdrant scroll": "([], None)",
    "chroma": "{'ids': [[]], 'embeddings': None, 'documents': [[]], 'uris': None, "
    "'included': ['metadatas', 'documents', 'distances'], 'data': None, 'metadatas': [[]], 'distances': [[]]}",
    "chroma get": {"ids": [], "documents": [], "included": ["metadatas", "documents"], "data": None, "metadatas": []},
    "pinecone": "QueryResponse(matches=[], namespace='prod', usage={'read_units': 1}, response_info=None)",
    "llamaindex": "VectorStoreQueryResult(nodes=[], similarities=[], ids=[])",
    # Modelled on their APIs.
    "pinecone rest": {"results": [], "matches": [], "namespace": "prod", "usage": {"readUnits": 5}},
    "pinecone records": {"result": {"hits": []}, "usage": {"read_units": 1, "embed_total_tokens": 8}},
    "qdrant rest": {"result": {"points": []}, "status": "ok", "time": 0.001, "usage": {"hardware": {"cpu": 1}}},
    "weaviate": "QueryReturn(objects=[])",
    "weaviate graphql": {"data": {"Get": {"Article": []}}},
    "milvus": "data: [[]]",
    "milvus 2.4": "data: ['[]'] , extra_info: {'cost': 0}",
    "milvus rest": {"code": 0, "cost": 0, "data": []},
    "elasticsearch": {
        "took": 2,
        "timed_out": False,
        "_shards": {"total": 1, "successful": 1, "skipped": 0, "failed": 0},
        "hits": {"total": {"value": 0, "relation": "eq"}, "max_score": None, "hits": []},
    },
    "solr": {"responseHeader": {"status": 0, "QTime": 1}, "response": {"numFound": 0, "start": 0, "docs": []}},
    "algolia": '{"hits": [], "nbHits": 0, "page": 0, "nbPages": 0, "hitsPerPage": 20, "exhaustiveNbHits": true, '
    '"exhaustiveTypo": true, "exhaustive": {"nbHits": true}, "query": "tea", "params": "query=tea", '
    '"renderingContent": {}, "processingTimeMS": 1, "processingTimingsMS": {"total": 1}, "serverTimeMS": 1}',
    "meilisearch": {"hits": [], "query": "tea", "processingTimeMs": 7, "limit": 20, "estimatedTotalHits": 0},
    "typesense": {"facet_counts": [], "found": 0, "hits": [], "out_of": 90, "request_params": {"q": "tea"}},
    "azure": {"@odata.context": "https://shop.example/indexes('kb')/$metadata#docs(*)", "value": []},
    "bedrock": {"ResponseMetadata": {"RequestId": "a", "HTTPStatusCode": 200}, "retrievalResults": []},
    "openai": {"object": "vector_store.search_results.page", "search_query": ["tea"], "data": [], "has_more": False},
    "tavily": {"query": "tea", "follow_up_questions": None, "answer": None, "results": [], "response_time": 1.28},
    "exa": {"requestId": "a", "resolvedSearchType": "neural", "results": [], "costDollars": {"total": 0.005}},
    "serper": {"searchParameters": {"q": "tea", "engine": "google"}, "organic": [], "credits": 1},
    "google": {
        "kind": "customsearch#search",
        "queries": {"request": [{"searchTerms": "tea"}]},
        "searchInformation": {"searchTime": 0.12, "totalResults": "0"},
    },
    "brave": {"type": "search", "query": {"original": "tea"}, "web": {"type": "search", "results": []}},
    "bocha": {"code": 200, "data": {"queryContext": {"originalQuery": "茶"}, "webPages": {"value": []}}},
    "dify": {"query": {"content": "退款"}, "records": []},
    "pandas": "Empty DataFrame\nColumns: [text, vector]\nIndex: []",
    "in mcp": {"content": [{"type": "text", "text": '{"matches": [], "namespace": "prod"}'}], "isError": False},
    "with the request": {"city": "Paris", "results": []},
}
SOMETHING = {
    "an answer without pages": {"query": "capital", "answer": "Paris", "results": []},
    "an answer box": {"searchParameters": {"q": "2+2"}, "answerBox": {"answer": "4"}, "organic": []},
    "a record": {"name": "Ann", "tier": "gold", "documents": []},
    "an order": {"order": 48213, "carrier": "DHL", "items": []},
    "a count alone": {"hits": {"total": {"value": 912}, "hits": []}},
    "aggregations": {"hits": {"total": {"value": 0}, "hits": []}, "aggregations": {"spent": {"value": 12.5}}},
    "other hits": {"results": [], "matches": [{"id": "a"}], "namespace": "prod"},
    "a check that passed": "Report(errors=[], checked=12)",
    "an object": "Customer(name='Ann', documents=[])",
    "a team": {"team": "Leeds", "league": "Premier", "rank": 4, "matches": []},
    "usage": {"usage": {"tokens": 912}, "alerts": []},
}


@pytest.mark.parametrize("name", NOTHING | SOMETHING)
def test_an_empty_reply_is_told_from_a_record_with_an_empty_list(name):
    result = reduce_result((NOTHING | SOMETHING)[name])
    assert (result.empty, result.failed) == (name in NOTHING, False)
