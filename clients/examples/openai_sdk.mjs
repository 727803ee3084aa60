// Asks and rates with OpenAI's SDK for Node. Needs `npm install openai`.
import OpenAI from "openai";

const url = process.env.PAWL_URL ?? "http://127.0.0.1:8400";
const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: process.env.PAWL_API_KEY || "none" });

const reply = await client.responses.create({ model: "support", input: "My card has not arrived." });
console.log(reply.output_text);

// The id of `client.chat.completions.create(...)` is rated in the same way.
await client.post("/feedback", { body: { id: reply.id, rating: "up" } });
console.log("Rated", reply.id);
