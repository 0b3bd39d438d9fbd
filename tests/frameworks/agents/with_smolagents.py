from smolagents import OpenAIServerModel, ToolCallingAgent, tool

from spanwatch.agent import hints


def answer_sync(prompt, search):
    @tool
    def search_orders(query: str) -> str:
        """Search the orders.

        Args:
            query: What to look for.
        """
        return search(query)

    model = OpenAIServerModel("gpt-4o-mini")
    agent = ToolCallingAgent(
        [search_orders], model, step_callbacks=[hints.smolagents], max_steps=100, verbosity_level=-1
    )
    return str(agent.run(prompt))
